// A hypothesis is a label sequence at a frame, with the sum over its alignments so far.
//
// The `beam` best that have arrived at a frame are expanded in rounds. In each, an arc that moves
// on puts a hypothesis among the arrivals of a later frame, where it is merged with any that has
// its labels. An arc that stays, with one more label, makes a hypothesis of the next round. Greedy
// search takes only the best arc. Each utterance goes at its own pace, so a batch needs as many
// calls of the networks as its slowest utterance does.
//
// A language model makes every label cost something and the blank nothing, which would delete
// words. So in each round the labels get back what the model takes from them on average. It then
// decides which label comes, and the networks alone decide whether one does.
//
// As in CTC's search, the prefix that is best without what it has at stake survives too.
#include "search.h"

#include <map>
#include <numeric>

#include "_kernels/beam_search/probabilities.h"
#include "_kernels/text/text_hash.h"

namespace xb::transducer {
namespace {

// A joiner that masks the blank must still let a hypothesis pass the frame.
constexpr double kLeastBlank = -1e4;

// What the joiner says of a prefix at a frame, as log-probabilities.
struct Choices {
  struct Label {
    int label;
    double score;
  };
  double blank;
  bool blank_is_best;
  std::vector<Label> labels;  // those worth trying, the best first
  std::vector<double> durations;
};

// Logarithms of sums over alignments: of the networks' probabilities, and with what they got back.
struct Sums {
  double own = -HUGE_VAL, fused = -HUGE_VAL;

  void add(Sums other) {
    *this = {Logarithmic::plus(own, other.own), Logarithmic::plus(fused, other.fused)};
  }
};

template <class Lm>
struct Hypothesis {
  uint64_t prefix, parent;
  typename Scorer<Lm>::Context context;
  Sums sums, after_blank;  // Only the second may end an utterance.
  double estimate;         // the scorer's
  double best_path;
  Span last;

  double rank() const { return sums.fused + estimate; }
};

template <class Lm>
class Utterance {
  using Entry = Hypothesis<Lm>;
  using List = std::vector<Entry>;

 public:
  Utterance(const SearchOptions& options, const Scorer<Lm>* scorer)
      : options_(options), scorer_(scorer), spans_(options.beam) {
    spans_.clear();
    const Span none = {0, kNoLabel, 0, 0, SpanStore::kNothing};
    Entry start = {Predictions::kEmptyPrefix, 0, {}, {0, 0}, {0, 0}, 0, 0, none};
    if (scorer) start.context = scorer->start();
    arrivals_[0] = {start};
  }

  void extend(int64_t first, int count) {
    offset_ = first - frames_;
    frames_ += count;
  }

  // Goes on until it lacks choices, and calls want(hypothesis, frame's number, place for them).
  // A greedy search asks for `window` frames at once, since most will be blanks.
  template <class Want>
  void advance(int window, Want want) {
    while (!active_.empty() || start_frame()) {
      bool lacks = false;
      for (const Entry& each : active_) {
        if (choices_.count({frame_, each.prefix})) continue;
        for (int t = frame_; t < frame_ + std::min(window, frames_ - frame_); ++t) {
          want(each, offset_ + t, choices_[{t, each.prefix}]);
        }
        lacks = true;
      }
      if (lacks) return;
      options_.beam == 1 ? take_best_arc() : take_all_arcs();
      ++round_;
    }
  }

  template <class Visit>
  void for_each_hypothesis(Visit visit) {
    for (Entry& each : active_) visit(each);
    for (auto& [frame, list] : arrivals_) {
      for (Entry& each : list) visit(each);
    }
  }

  std::vector<Found> best(int count) {
    if (spans_.is_full()) collect_spans();
    // A path of TDT must land on the end with a blank. But one that a model is far surer of may
    // overshoot, as where a recording was cut, and its last label is then worth keeping.
    List whole, all;
    for (const auto& [frame, list] : arrivals_) {
      all.insert(all.end(), list.begin(), list.end());
      for (Entry each : list) {
        each.sums = each.after_blank;
        if (frame == frames_ && each.sums.own > -HUGE_VAL) whole.push_back(each);
      }
    }
    merge(all);
    const Ranking exact = ranked(whole), any = ranked(all);
    const bool is_exact =
        !exact.empty() && exact[0].first.score >= any[0].first.score - options_.prune;
    const Ranking& chosen = is_exact ? exact : any;
    std::vector<Found> found;
    spans_.reserve(count = std::min<size_t>(count, chosen.size()));
    for (int i = 0; i < count; ++i) {
      found.push_back(chosen[i].first);
      found.back().spans = spans_.keep(spans_.add(chosen[i].second));
    }
    return found;
  }

  const SpanStore& spans() const { return spans_; }

 private:
  using Ranking = std::vector<std::pair<Found, Span>>;

  // A label that may follow a hypothesis.
  struct Candidate {
    const Entry* from;
    const Choices* choices;
    Choices::Label label;
    typename Scorer<Lm>::Context context;
    double estimate;
  };

  bool start_frame() {
    for (; active_.empty() && !arrivals_.empty() && arrivals_.begin()->first < frames_;
         round_ = 0) {
      frame_ = arrivals_.begin()->first;
      active_ = std::move(arrivals_.begin()->second);
      arrivals_.erase(arrivals_.begin());
      choices_.erase(choices_.begin(), choices_.lower_bound({frame_, 0}));
      // Those that have jumped over this frame have paid for more, so they are a fair bar.
      keep_best(active_, bar(false));
      if (spans_.is_full()) collect_spans();
    }
    return !active_.empty();
  }

  const Choices& choices_of(const Entry& entry) const {
    return choices_.at({frame_, entry.prefix});
  }
  int slots() const { return std::max<int>(1, options_.durations.size()); }
  int advance_of(int slot, bool is_label) const {
    return options_.durations.empty() ? !is_label : options_.durations[slot];
  }

  void take_best_arc() {
    const Entry from = active_[0];
    const Choices& choices = choices_of(from);
    const auto& durations = choices.durations;
    const int slot = int(std::max_element(durations.begin(), durations.end()) - durations.begin());
    const double credit = list_candidates();
    const auto is_worse = [](const Candidate& a, const Candidate& b) {
      return a.label.score + a.estimate < b.label.score + b.estimate;
    };
    const auto label = std::max_element(candidates_.begin(), candidates_.end(), is_worse);
    if (choices.blank_is_best || label == candidates_.end()) {
      // At max_symbols the blank is forced, and it skips no frame that might have speech.
      const int frames = choices.blank_is_best ? std::max(advance_of(slot, false), 1) : 1;
      arrivals_[frame_ + frames] = {after_blank(from, choices.blank + durations[slot])};
      active_.clear();
    } else if (const Entry next = after_label(*label, slot, credit); advance_of(slot, true)) {
      arrivals_[frame_ + advance_of(slot, true)] = {next};
      active_.clear();
    } else {
      active_ = {next};
    }
  }

  void take_all_arcs() {
    for (const Entry& each : active_) {
      const Choices& choices = choices_of(each);
      for (int slot = 0; slot < slots(); ++slot) {
        if (const int frames = advance_of(slot, false)) {
          const double score = std::max(choices.blank + choices.durations[slot], kLeastBlank);
          arrivals_[frame_ + frames].push_back(after_blank(each, score));
        }
      }
    }
    const double credit = list_candidates();
    List staying;
    for (const Candidate& candidate : candidates_) {
      for (int slot = 0; slot < slots(); ++slot) {
        const int frames = advance_of(slot, true);
        if (candidate.choices->durations[slot] == -HUGE_VAL) continue;
        (frames ? arrivals_[frame_ + frames] : staying)
            .push_back(after_label(candidate, slot, credit));
      }
    }
    for (auto& [frame, list] : arrivals_) merge(list);
    // One whose choices are known costs nothing more, and adds to a prefix that is in the beam.
    const auto is_new = [&](const Entry& each) { return !choices_.count({frame_, each.prefix}); };
    const auto known = std::partition(staying.begin(), staying.end(), is_new);
    active_.assign(known, staying.end());
    staying.erase(known, staying.end());
    keep_best(staying, bar(true));
    active_.insert(active_.end(), staying.begin(), staying.end());
  }

  // Fills candidates_, and returns what each label gets back of the language model's cost.
  double list_candidates() {
    candidates_.clear();
    if (round_ >= options_.max_symbols) return 0;
    double plain = -HUGE_VAL, fused = -HUGE_VAL;
    for (Entry& from : active_) {
      const Choices& choices = choices_of(from);
      for (const Choices::Label label : choices.labels) {
        Candidate candidate = {&from, &choices, label, from.context, 0};
        if (scorer_) {
          if (scorer_->advance(from.context, label.label, candidate.context) == -HUGE_VAL) continue;
          candidate.estimate = scorer_->estimate(candidate.context);
          const double cost =
              scorer_->lm_estimate(from.context) - scorer_->lm_estimate(candidate.context);
          plain = Logarithmic::plus(plain, from.rank() + label.score);
          fused = Logarithmic::plus(fused, from.rank() + label.score - cost);
        }
        candidates_.push_back(candidate);
      }
    }
    return fused == -HUGE_VAL ? 0 : plain - fused;
  }

  static Entry after_blank(Entry entry, double score) {
    entry.sums = entry.after_blank = {entry.sums.own + score, entry.sums.fused + score};
    entry.best_path += score;
    return entry;
  }

  Entry after_label(const Candidate& candidate, int slot, double credit) {
    const Entry& from = *candidate.from;
    const auto [label, token_score] = candidate.label;
    const double score = token_score + candidate.choices->durations[slot];
    const int frames = std::max(advance_of(slot, true), 1);
    spans_.reserve(1);
    const Span span = {std::exp(token_score) * frames, label, frame_, frame_ + frames,
                       spans_.add(from.last)};
    return {hash_with(from.prefix, label),
            from.prefix,
            candidate.context,
            {from.sums.own + score, from.sums.fused + score + credit},
            {},
            candidate.estimate,
            from.best_path + score,
            span};
  }

  // Sums those that have the same labels, and orders the list, the best first.
  static void merge(List& list) {
    std::stable_sort(list.begin(), list.end(),
                     [](auto& a, auto& b) { return a.prefix < b.prefix; });
    size_t kept = 0;
    for (const Entry& each : list) {
      if (!kept || list[kept - 1].prefix != each.prefix) {
        list[kept++] = each;
        continue;
      }
      Entry& same = list[kept - 1];
      same.sums.add(each.sums);
      same.after_blank.add(each.after_blank);
      if (each.best_path > same.best_path) same.best_path = each.best_path, same.last = each.last;
    }
    list.resize(kept);
    std::stable_sort(list.begin(), list.end(),
                     [](auto& a, auto& b) { return a.rank() > b.rank(); });
  }

  double secure(const Entry& entry) const {
    return entry.rank() - scorer_->at_stake(entry.context);
  }

  // What a hypothesis of this frame must beat to matter at a later one: by its rank, and without
  // what it has at stake. Within a frame the ranks only fall, unless a hot word is spelled.
  struct Bar {
    double rank = -HUGE_VAL, secure = -HUGE_VAL;
  };

  Bar bar(bool within_beam) const {
    Bar bar;
    for (const auto& [frame, list] : arrivals_) {
      if (within_beam && int(list.size()) >= options_.beam) {
        bar.rank = std::max(bar.rank, list[options_.beam - 1].rank());
      }
      if (!within_beam) bar.rank = std::max(bar.rank, list[0].rank() - 2 * options_.prune);
      for (size_t i = 0; scorer_ && scorer_->can_lose() && i < list.size(); ++i) {
        bar.secure = std::max(bar.secure, secure(list[i]));
      }
    }
    return bar;
  }

  void keep_best(List& list, Bar bar) const {
    merge(list);
    size_t count = 0;
    while (count < std::min<size_t>(list.size(), options_.beam) && list[count].rank() > bar.rank)
      ++count;
    if (scorer_ && scorer_->can_lose() && !list.empty()) {
      const auto anchor = std::max_element(list.begin(), list.end(),
                                           [&](auto& a, auto& b) { return secure(a) < secure(b); });
      if (anchor >= list.begin() + count && secure(*anchor) > bar.secure) list[count++] = *anchor;
    }
    list.resize(count);
  }

  Ranking ranked(const List& list) const {
    Ranking ranking;
    for (const Entry& each : list) {
      // The labels have had the charge for unknown words back, so here it counts.
      const Final text = scorer_ ? scorer_->finish(each.context) : Final{};
      const double added = each.sums.fused - each.sums.own - text.charge;
      if (text.score == -HUGE_VAL) continue;
      ranking.push_back(
          {{each.sums.own + added + text.score, each.sums.own, added + text.lm_score}, each.last});
    }
    std::stable_sort(ranking.begin(), ranking.end(),
                     [](auto& a, auto& b) { return a.first.score > b.first.score; });
    return ranking;
  }

  void collect_spans() {
    for_each_hypothesis([&](Entry& each) { each.last.before = spans_.keep(each.last.before); });
    spans_.empty_nursery();
  }

  const SearchOptions& options_;
  const Scorer<Lm>* const scorer_;
  SpanStore spans_;
  int frames_ = 0, frame_ = 0, round_ = 0;
  int64_t offset_ = 0;  // from a frame to its number in the joins
  List active_;
  std::map<int, List> arrivals_;
  std::map<std::pair<int, uint64_t>, Choices> choices_;  // by frame and prefix
  std::vector<Candidate> candidates_;
};

template <class Lm>
class BatchSearch final : public Search {
 public:
  BatchSearch(SearchOptions options, const Scorer<Lm>* scorer, int count)
      : options_(std::move(options)),
        most_labels_(scorer ? options_.tokens : options_.beam),
        terms_(options_.tokens + FrameKernel::kPadding),
        labels_(options_.tokens + 1) {
    for (int i = 0; i < count; ++i) utterances_.emplace_back(options_, scorer);
  }

  void extend(int utterance, int64_t first, int count) override {
    utterances_[utterance].extend(first, count);
  }

  const Joins& ask() override {
    if (predictions.has_grown()) {
      predictions.collect([&](auto visit) {
        for (auto& utterance : utterances_) {
          utterance.for_each_hypothesis([&](auto& each) { visit(each.prefix, each.parent); });
        }
      });
    }
    predictions.wanted = {};
    joins_ = {};
    places_.clear();
    // A call costs about as much as this many rows of it. TDT jumps over its blanks anyway.
    const int window =
        options_.beam == 1 && options_.durations.empty()
            ? std::clamp<int>(kRowsInACall / std::max<size_t>(utterances_.size(), 1), 1, 8)
            : 1;
    for (auto& utterance : utterances_) {
      utterance.advance(window, [&](const Hypothesis<Lm>& each, int64_t frame, Choices& place) {
        joins_.frames.push_back(frame);
        joins_.rows.push_back(predictions.row_of(each.prefix, each.parent, each.last.label));
        places_.push_back(&place);
      });
    }
    return joins_;
  }

  bool answer(size_t join, const FrameKernel& kernel, const void* logits, bool single) override {
    const auto logit = [&](int index) {
      return single ? double(static_cast<const float*>(logits)[index])
                    : static_cast<const double*>(logits)[index];
    };
    const FrameSoftmax softmax = kernel.softmax(logits, options_.tokens, terms_.data());
    if (!(softmax.total > 0)) return false;
    const double normaliser = softmax.peak + std::log(softmax.total);
    Choices& choices = *places_[join];
    choices.labels.clear();
    // The search by terms only narrows the list, since those underflow.
    const double least = options_.prune < 50 ? 0.99 * std::exp(-options_.prune) : 0;
    const int count = kernel.find(terms_.data(), options_.tokens, least, labels_.data());
    for (int i = 0; i < count; ++i) {
      const double own = logit(labels_[i]);
      if (labels_[i] == options_.blank || own == -HUGE_VAL || own < softmax.peak - options_.prune)
        continue;
      choices.labels.push_back({labels_[i], own - normaliser});
    }
    const auto end = choices.labels.begin() + std::min<size_t>(most_labels_, choices.labels.size());
    std::partial_sort(choices.labels.begin(), end, choices.labels.end(), [](auto& a, auto& b) {
      return a.score != b.score ? a.score > b.score : a.label < b.label;
    });
    choices.labels.erase(end, choices.labels.end());
    choices.blank = std::max(logit(options_.blank) - normaliser, kLeastBlank);
    // Of equal logits the lowest class wins, as in an argmax.
    const bool ties = !choices.labels.empty() && logit(choices.labels[0].label) == softmax.peak;
    choices.blank_is_best = logit(options_.blank) == softmax.peak &&
                            !(ties && choices.labels[0].label < options_.blank);

    choices.durations.assign(std::max<size_t>(options_.durations.size(), 1), 0);
    double total = options_.durations.empty() ? 0 : -HUGE_VAL;
    for (size_t slot = 0; slot < options_.durations.size(); ++slot) {
      const double own = choices.durations[slot] = logit(options_.tokens + int(slot));
      if (!(own < HUGE_VAL)) return false;
      total = Logarithmic::plus(total, own);
    }
    for (double& each : choices.durations) each -= total;
    return total > -HUGE_VAL;
  }

  std::vector<Found> best(int utterance, int count) override {
    return utterances_[utterance].best(count);
  }
  const SpanStore& spans(int utterance) const override { return utterances_[utterance].spans(); }

 private:
  static constexpr int kRowsInACall = 64;

  const SearchOptions options_;
  const int most_labels_;
  std::deque<Utterance<Lm>> utterances_;
  Joins joins_;
  std::vector<Choices*> places_;
  std::vector<double> terms_;  // floats, if the logits are
  std::vector<int32_t> labels_;
};

}  // namespace

std::unique_ptr<Search> Search::make(SearchOptions options, int utterances) {
  if (!options.scorer) return std::make_unique<BatchSearch<NoLm>>(options, nullptr, utterances);
  const auto with = [&](const auto& scorer) -> std::unique_ptr<Search> {
    using Lm = std::decay_t<decltype(scorer.lm())>;
    return std::make_unique<BatchSearch<Lm>>(options, &scorer, utterances);
  };
  return std::visit(with, *options.scorer);
}

}  // namespace xb::transducer
