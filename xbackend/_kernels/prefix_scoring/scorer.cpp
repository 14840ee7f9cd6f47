#include "scorer.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <tuple>

namespace xb {
namespace {

constexpr double kLn2 = 0.6931471805599453;
constexpr int kMostLanes = 8;

std::atomic<uint64_t> scorers_made{0};

size_t padded(int frames) { return (frames + kFramePadding - 1) / kFramePadding * kFramePadding; }

int origin_of(int frame) { return frame / kFramePadding * kFramePadding; }

double log_of(Probability x) { return x.exponent * kLn2 + std::log(x.mantissa); }

Probability normal(double mantissa, double exponent) {
  return mantissa < 2 ? Probability{mantissa, exponent} : Probability{mantissa / 2, exponent + 1};
}

Probability from_log(double x) {
  const double octaves = x / kLn2, whole = std::floor(octaves);
  return std::isfinite(octaves) ? normal(std::exp2(octaves - whole), whole) : kImpossible;
}

// The recursion with blanks alone, which is the whole of it for the empty prefix.
void stay_silent(const TiledFrames& frames, int first, const Recursion& recursion) {
  Frontier& frontier = *recursion.frontier;
  const int origin = origin_of(first);
  recursion.any[first - origin] = frontier.any;
  Probability x = recursion.in_blank[first - origin] = frontier.in_blank;
  for (int t = first; t < frames.count; ++t) {
    x = normal(x.mantissa * frames.blanks[t].mantissa, x.exponent + frames.blanks[t].exponent);
    recursion.any[t + 1 - origin] = recursion.in_blank[t + 1 - origin] = x;
  }
  frontier.any = frontier.in_blank = x;
  frontier.in_label = kImpossible;
}

// Gives a prefix's arrays room for `frames` frames, and keeps their first `kept` values.
void resize(Prefix& prefix, int frames, int kept) {
  for (auto* const array : {&prefix.any, &prefix.in_blank}) {
    std::unique_ptr<Probability[]> grown(new Probability[padded(frames) + 1]);
    std::copy_n(array->get(), kept, grown.get());
    std::fill_n(grown.get() + frames + 1, padded(frames) - frames, kImpossible);
    *array = std::move(grown);
  }
}

// The frontiers of the empty prefix, of each that the frames can spell, and of one that they
// cannot.
size_t longest_lineage(int frames) { return size_t(frames) + 2; }

// Moves to the lineage the surplus labels that this many frames have room for.
void take_up_surplus(Prefix& prefix, int frames) {
  const size_t first = prefix.lineage.size();
  const size_t taken = std::min(prefix.surplus_count, longest_lineage(frames) - first);
  prefix.lineage.resize(first + taken);
  const Surplus* node = prefix.surplus.get();
  for (size_t i = prefix.surplus_count; i-- > 0; node = node->before.get()) {
    if (i < taken) prefix.lineage[first + i] = {node->label};
  }
  prefix.surplus_count -= taken;
}

// At -O2, std::fill_n writes one number at a time.
template <class R>
void fill(R* row, size_t count, R value) {
  size_t done = std::min<size_t>(count, 16);
  std::fill_n(row, done, value);
  for (; done < count; done *= 2) std::copy_n(row, std::min(done, count - done), row + done);
}

// Prefixes of one utterance and one number of frames, which the recursion takes together.
struct Group {
  int count = 0;
  size_t members[kMostLanes];
};

std::vector<Group> group(const std::vector<Prefix*>& prefixes, int lanes) {
  const auto key = [&](size_t i) {
    return std::tuple(prefixes[i]->utterance, prefixes[i]->frames);
  };
  std::vector<size_t> order(prefixes.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return key(a) < key(b); });
  std::vector<Group> groups;
  for (const size_t index : order) {
    if (prefixes[index]->has_ended()) continue;
    const bool joins = !groups.empty() && groups.back().count < lanes &&
                       key(groups.back().members[0]) == key(index);
    Group& open = joins ? groups.back() : groups.emplace_back();
    open.members[open.count++] = index;
  }
  return groups;
}

// The numbers that `replay` needs for each of its four arrays in each lane.
size_t replay_span(int first, int end) { return padded(end) + 1 - origin_of(first); }

// Runs the recursion over the frames that a group has missed: first for the empty prefix, then for
// each longer one in its lineage. Two pairs of arrays take turns as the input and the output.
void replay(const PrefixKernel& kernel, const TiledFrames& frames,
            const std::vector<Prefix*>& prefixes, const Group& group, Probability* workspace) {
  const int first = prefixes[group.members[0]]->frames, skipped = first - origin_of(first);
  const size_t span = replay_span(first, frames.count);
  const auto at_length = [&](int lane, size_t length) {
    Probability* const any = workspace + (4 * lane + length % 2 * 2) * span;
    return Recursion{nullptr, &prefixes[group.members[lane]]->lineage[length], any, any + span};
  };
  for (int lane = 0; lane < group.count; ++lane) stay_silent(frames, first, at_length(lane, 0));
  for (size_t length = 1;; ++length) {
    Recursion recursions[kMostLanes];
    int count = 0;
    for (int lane = 0; lane < group.count; ++lane) {
      if (length >= prefixes[group.members[lane]]->lineage.size()) continue;
      const Recursion shorter = at_length(lane, length - 1);
      Recursion& next = recursions[count++] = at_length(lane, length);
      next.entering =
          next.frontier->label == shorter.frontier->label ? shorter.in_blank : shorter.any;
    }
    if (count == 0) break;
    kernel.recur(frames, first, frames.count, recursions, count, false);
  }
  for (int lane = 0; lane < group.count; ++lane) {
    Prefix& prefix = *prefixes[group.members[lane]];
    const Recursion own = at_length(lane, prefix.lineage.size() - 1);
    std::copy_n(own.any + skipped, frames.count - first + 1, &prefix.any[first]);
    std::copy_n(own.in_blank + skipped, frames.count - first + 1, &prefix.in_blank[first]);
  }
}

}  // namespace

PrefixScorer::PrefixScorer(const PrefixKernel& kernel, size_t number_bytes, size_t utterances,
                           PrefixOptions options)
    : id(scorers_made++),
      number_bytes(number_bytes),
      options(options),
      kernel_(kernel),
      recordings_(utterances),
      all_classes_(options.classes) {
  std::iota(all_classes_.begin(), all_classes_.end(), 0);
}

TiledFrames PrefixScorer::frames_of(const Prefix& prefix) const {
  const Recording& own = recordings_[prefix.utterance];
  return {own.tiles.data(), own.offsets.data(), own.blanks.data(), own.frames, options.classes};
}

void PrefixScorer::make_room(Recording& recording, int frames) const {
  recording.offsets.resize(padded(frames), -HUGE_VAL);
  recording.blanks.resize(frames);
  const size_t wanted = (frames + kernel_.tile_frames - 1) / kernel_.tile_frames;
  if (wanted <= recording.tiles.size()) return;
  const size_t tile_bytes = number_bytes * kernel_.tile_frames * options.classes;
  std::unique_ptr<char[]> block(
      new char[(wanted - recording.tiles.size()) * tile_bytes + kAlignment]);
  char* tile = block.get() + -reinterpret_cast<uintptr_t>(block.get()) % kAlignment;
  recording.blocks.push_back(std::move(block));
  for (; recording.tiles.size() < wanted; tile += tile_bytes) recording.tiles.push_back(tile);
}

void PrefixScorer::read_blanks(Recording& recording, int frames) const {
  const int width = kernel_.tile_frames;
  for (int t = recording.frames; t < frames; ++t) {
    const char* const tile = recording.tiles[t / width];
    const size_t index = size_t(options.blank) * width + t % width;
    const double entry = number_bytes == 4 ? reinterpret_cast<const float*>(tile)[index]
                                           : reinterpret_cast<const double*>(tile)[index];
    recording.blanks[t] = from_log(entry + recording.offsets[t]);
  }
}

bool PrefixScorer::extend(const Batch& batch) {
  const std::lock_guard<std::mutex> lock(mutex_);
  const int width = kernel_.tile_frames;
  std::vector<TileInput> inputs;
  for (size_t b = 0; b < recordings_.size(); ++b) {
    const Utterance& chunk = batch.utterances[b];
    Recording& recording = recordings_[b];
    if (chunk.frames > (1 << 30) - recording.frames) throw std::bad_alloc();
    const int first = recording.frames, end = first + chunk.frames;
    make_room(recording, end);
    for (int t = first; t < end; t += width - t % width) {
      inputs.push_back({chunk.logits + (t - first) * chunk.logits_stride, chunk.logits_stride,
                        options.classes, t % width, std::min(width, t % width + end - t),
                        options.normalize, recording.tiles[t / width], &recording.offsets[t]});
    }
  }
  std::atomic<bool> valid{true};
  const int workers = workers_for(0.4 * inputs.size() * width * options.classes, batch.threads);
  run_tasks(batch.threads, workers, inputs.size(), [&](size_t index, int) {
    if (!kernel_.fill_tile(inputs[index])) valid = false;
  });
  for (size_t b = 0; b < recordings_.size(); ++b) {
    Recording& recording = recordings_[b];
    if (valid) {
      read_blanks(recording, recording.frames + batch.utterances[b].frames);
      recording.frames += batch.utterances[b].frames;
    } else {
      std::fill(recording.offsets.begin() + recording.frames, recording.offsets.end(), -HUGE_VAL);
    }
  }
  return valid;
}

std::vector<std::unique_ptr<Prefix>> PrefixScorer::start() {
  const std::lock_guard<std::mutex> lock(mutex_);
  std::vector<std::unique_ptr<Prefix>> prefixes;
  for (const Recording& recording : recordings_) {
    const int utterance = int(prefixes.size());
    Prefix& prefix = *prefixes.emplace_back(new Prefix{id, utterance, recording.frames});
    prefix.lineage = {{-1, kImpossible, kCertain, kCertain, kCertain}};
    resize(prefix, prefix.frames, 0);
    stay_silent(frames_of(prefix), 0,
                {nullptr, prefix.lineage.data(), prefix.any.get(), prefix.in_blank.get()});
  }
  return prefixes;
}

std::vector<std::unique_ptr<Prefix>> PrefixScorer::advance(Threads threads,
                                                           const std::vector<Prefix*>& parents,
                                                           const std::vector<int32_t>& labels) {
  const std::lock_guard<std::mutex> lock(mutex_);
  std::vector<std::unique_ptr<Prefix>> owned;
  std::vector<Prefix*> children;
  double frames = 0;
  for (size_t i = 0; i < parents.size(); ++i) {
    const Prefix& parent = *parents[i];
    Prefix& child = *owned.emplace_back(new Prefix{id, parent.utterance, parent.frames});
    children.push_back(&child);
    if (parent.has_ended() || labels[i] == options.blank || labels[i] == options.eos) continue;
    child.lineage.reserve(parent.lineage.size() + 1);
    child.lineage.assign(parent.lineage.begin(), parent.lineage.end());
    if (child.lineage.size() < longest_lineage(child.frames)) {
      child.lineage.push_back({labels[i]});
    } else {
      // The last frontier is impossible, and stays so when the recursion is run on it again.
      child.surplus.reset(new Surplus{labels[i], parent.surplus});
      child.surplus_count = parent.surplus_count + 1;
    }
    resize(child, child.frames, 0);
    frames += child.frames;
  }
  const std::vector<Group> groups = group(children, kernel_.recursion_lanes);
  run_tasks(threads, workers_for(4 * frames, threads), groups.size(), [&](size_t index, int) {
    const Group& group = groups[index];
    Recursion recursions[kMostLanes];
    for (int lane = 0; lane < group.count; ++lane) {
      const size_t i = group.members[lane];
      const Prefix& parent = *parents[i];
      const auto& entering =
          labels[i] == parent.lineage.back().label ? parent.in_blank : parent.any;
      recursions[lane] = {entering.get(), &children[i]->lineage.back(), children[i]->any.get(),
                          children[i]->in_blank.get()};
    }
    const Prefix& any_one = *children[group.members[0]];
    kernel_.recur(frames_of(any_one), 0, any_one.frames, recursions, group.count,
                  options.increments);
  });
  return owned;
}

void PrefixScorer::catch_up(Threads threads, const std::vector<Prefix*>& prefixes) {
  std::vector<Prefix*> behind;
  std::copy_if(prefixes.begin(), prefixes.end(), std::back_inserter(behind), [&](Prefix* each) {
    return !each->has_ended() && each->frames < frames_of(*each).count;
  });
  if (behind.empty()) return;
  std::sort(behind.begin(), behind.end(), std::less<>());
  behind.erase(std::unique(behind.begin(), behind.end()), behind.end());

  size_t span = 0;
  double cells = 0;
  for (Prefix* const prefix : behind) {
    const int end = frames_of(*prefix).count;
    resize(*prefix, end, prefix->frames + 1);
    take_up_surplus(*prefix, end);
    span = std::max(span, replay_span(prefix->frames, end));
    cells += double(end - prefix->frames) * prefix->lineage.size();
  }
  if (options.silent) {
    for (Prefix* const prefix : behind) {
      const int origin = origin_of(prefix->frames);
      stay_silent(
          frames_of(*prefix), prefix->frames,
          {nullptr, &prefix->lineage.back(), &prefix->any[origin], &prefix->in_blank[origin]});
    }
  } else {
    const std::vector<Group> groups = group(behind, kernel_.recursion_lanes);
    const int workers = int(std::min<size_t>(workers_for(4 * cells, threads), groups.size()));
    const size_t share = 4 * kernel_.recursion_lanes * span;
    std::vector<Probability> workspace(workers * share);
    run_tasks(threads, workers, groups.size(), [&](size_t index, int worker) {
      const TiledFrames frames = frames_of(*behind[groups[index].members[0]]);
      replay(kernel_, frames, behind, groups[index], &workspace[worker * share]);
    });
  }
  for (Prefix* const prefix : behind) prefix->frames = frames_of(*prefix).count;
}

template <class R>
void PrefixScorer::score_one(const Prefix& prefix, const int32_t* candidates, int count, R* row,
                             R* listed, char* workspace) const {
  const R floor = R(options.floor);
  const bool scattered = options.by_class && candidates;
  const int width = scattered ? options.classes : count;
  // A prefix that is at the floor can fall no further.
  if (prefix.has_ended()) return fill(row, width, options.increments ? 0 : floor);
  const Frontier& own = prefix.lineage.back();
  const double baseline = options.increments ? log_of(own.started) : 0;
  if (baseline <= options.floor) return fill(row, width, R(0));

  // Rounding must not make a probability exceed 1.
  const double ceiling = options.normalize && !options.increments ? 0 : HUGE_VAL;
  const TiledFrames frames = frames_of(prefix);
  const auto sum = [&](const Probability* entering, const int32_t* classes, int size, R* scores) {
    kernel_.sum(frames,
                {entering, classes, size, baseline, options.floor, ceiling,
                 reinterpret_cast<char*>(scores)},
                workspace);
  };
  const R whole = R(std::clamp(log_of(own.any) - baseline, options.floor, ceiling));
  R* const scores = scattered ? listed : row;
  const auto correct = [&](int32_t label, R& score) {
    if (label == options.eos) score = whole;
    else if (label == options.blank) score = floor;
    else if (label == own.label) sum(prefix.in_blank.get(), &label, 1, &score);
  };
  sum(prefix.any.get(), candidates ? candidates : all_classes_.data(), count, scores);
  if (candidates) {
    for (int k = 0; k < count; ++k) correct(candidates[k], scores[k]);
  } else {
    for (const int label : {options.eos, options.blank, own.label})
      if (label >= 0) correct(label, scores[label]);
  }
  if (scattered) {
    fill(row, width, floor);
    for (int k = 0; k < count; ++k) row[candidates[k]] = listed[k];
    row[options.eos] = whole;
  }
}

void PrefixScorer::score(Threads threads, const std::vector<Prefix*>& prefixes,
                         const int32_t* candidates, int count, char* scores) {
  const std::lock_guard<std::mutex> lock(mutex_);
  catch_up(threads, prefixes);
  int longest = 0;
  double nanoseconds = 0;
  for (const Prefix* const prefix : prefixes) {
    if (prefix->has_ended()) continue;
    longest = std::max(longest, prefix->frames);
    nanoseconds += prefix->frames + 20.0 * count;
  }
  const int workers = int(std::min<size_t>(workers_for(nanoseconds, threads), prefixes.size()));
  Arena share = {nullptr, kernel_.workspace_bytes(longest)};
  const size_t kernel_bytes = share.used;
  share.take<char>(count * number_bytes);
  const Workspace workspace(workers * share.used, SIZE_MAX);
  const size_t row_bytes = number_bytes * (options.by_class ? options.classes : count);
  run_tasks(threads, workers, prefixes.size(), [&](size_t i, int worker) {
    const int32_t* const own = candidates ? candidates + i * count : nullptr;
    const auto run = [&](auto* row) {
      char* const memory = workspace.part(worker * share.used, share.used);
      score_one(*prefixes[i], own, count, row, decltype(row)(memory + kernel_bytes), memory);
    };
    if (number_bytes == 4) run(reinterpret_cast<float*>(scores + i * row_bytes));
    else run(reinterpret_cast<double*>(scores + i * row_bytes));
  });
}

}  // namespace xb
