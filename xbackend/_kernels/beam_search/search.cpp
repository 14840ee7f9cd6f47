// For a prefix y whose last label is c and whose parent is x, B(y) and L(y) are the probabilities
// of its alignments so far that end in a blank and in c. A frame with probabilities p gives
//
//   B'(y) = (B(y) + L(y)) p(blank)
//   L'(y) = (L(y) + f(y) (B(x) + L(x))) p(c),  less the term L(x) if x ends in c too,
//
// where the factor f(y) is what the language model and the hot words add for that label. The same
// recursion with maxima in place of sums gives each prefix's best alignment.
//
// On each frame every prefix of the beam stays, with that update, and is extended by labels. The
// `beam` best of all those survive. Bounds skip the extensions that could not be among them.
//
// The factors include credit for a hot word that has only begun, and a beam could fill with
// prefixes that never complete it. So one more prefix survives: the anchor, which is the best
// without that credit. With a closed vocabulary, it is the best that ends in a whole word.
//
// For an n-best, a full beam drops prefixes that repeat another's text. Pruning also drops those
// that differ from `nbest` better ones only before their last eight labels and have the same
// context, since on a long recording such near ties would fill the beam; and at the end, those
// whose score is the highest only because it leaves out the charge for unknown words.
//
// A prefix is known by a 64-bit hash, so two are confused with a chance of beam^2 / 10^19 a frame.
#include "search.h"

#include <cmath>
#include <cstring>
#include <tuple>

#include "_kernels/text/text_hash.h"
#include "probabilities.h"

namespace xb {
namespace {

struct Path {
  double score;  // the sum of its logits, less each frame's peak
  Span last;
};

// What a frame changes of a prefix.
struct State {
  // These are arrays, since an index is quicker than a branch that cannot be predicted.
  enum { kTotal, kInBlank, kInLabel };
  double sums[3];
  Path paths[2];       // the best that end in a blank, and in the label
  bool ends_in_label;  // whether the second of those is the better

  double total() const { return sums[kTotal]; }
  const Path& best_path() const { return paths[ends_in_label]; }
  // A label follows itself only after a blank.
  double before(bool repeat) const { return sums[repeat]; }
  const Path& path_before(bool repeat) const { return paths[ends_in_label & !repeat]; }
};

struct Prefix {
  uint64_t hash, parent_hash;
  uint64_t recent;    // a hash of the last eight labels
  uint64_t children;  // bit (label % 64) is set for each child in the beam
  double factor;
  int32_t label;   // the last one; the blank, for the empty prefix
  int32_t parent;  // its slot, or 0 if it is not in the beam
  bool repeat;     // whether the parent ends in the same label
};

// One frame's logits, and the terms of its softmax in the same type.
struct Frame {
  const void *logits, *terms;
  bool single;
  double peak, inverse_total;

  double logit(int label) const { return number(logits, label) - peak; }
  double probability(int label) const { return number(terms, label) * inverse_total; }
  double number(const void* array, int label) const {
    return single ? static_cast<const float*>(array)[label]
                  : static_cast<const double*>(array)[label];
  }
};

struct Extension {
  int32_t slot, label;
};

template <class Vector>
void grow(Vector& vector, size_t size) {
  if (vector.size() < size) vector.resize(size);
}

// The beam is in slots 1 to size_. Slot 0 has probability zero, and stands for an absent parent.
template <class P, class Lm>
class BeamSearch final : public Search {
 public:
  BeamSearch(const SearchOptions& options, const Scorer<Lm>* scorer, const InstructionSet& kernels)
      : options_(options),
        kernels_(kernels),
        scorer_(scorer),
        has_anchor_(scorer && scorer->can_lose()),
        width_(options.beam + has_anchor_),
        least_term_(P::from_log(-options.prune)),
        spans_(options.beam),
        block_frames_(std::clamp(1024 / options.classes, 1, kLongestBlock)),
        terms_(block_frames_ * size_t(options.classes) + kPadding),
        row_(P::kIsLog ? options.classes + kPadding : 0),
        labels_(options.classes + 1) {
    if constexpr (kHasLevels) {
      for (int level = 0; level < Outlooks::kLevels; ++level) {
        levels_.push_back(P::from_log(P::limit(scorer->lm().of_level(level))));
      }
    }
    restart();
  }

  void restart() override {
    ++utterance_;
    frame_count_ = 0;
    log_scale_ = 0;
    spans_.clear();
    resize(1);
    const Path none = {-HUGE_VAL, {0, kNoLabel, 0, 0, SpanStore::kNothing}};
    now_[0] = next_[0] = {{P::kZero, P::kZero, P::kZero}, {none, none}, false};
    now_[1] = {{P::kOne, P::kOne, P::kZero}, {{0, none.last}, none}, false};
    prefixes_[1] = {1, 0, 0, 0, P::kOne, options_.blank, 0, false};
    if (scorer_) words_[1] = with_ceilings(scorer_->start(), 0);
    if (options_.spellings) texts_[1] = kEmptyText;
    link();
  }

  bool advance(const Chunk& frames) override {
    const FrameKernel& kernel = (frames.single ? kernels_.float32 : kernels_.float64).frame;
    const size_t row_bytes = size_t(options_.classes) * (frames.single ? 4 : 8);
    for (int first = 0; first < frames.count;) {
      // The steps of a short softmax wait for each other, but those of several frames overlap.
      Frame block[kLongestBlock];
      const int count = std::min(block_frames_, frames.count - first);
      for (int t = 0; t < count; ++t, ++first) {
        const char* const logits = frames.logits + first * frames.stride;
        char* const terms = reinterpret_cast<char*>(terms_.data()) + t * row_bytes;
        const FrameSoftmax softmax = kernel.softmax(logits, options_.classes, terms);
        if (!(softmax.total > 0)) return false;
        block[t] = {logits, terms, frames.single, softmax.peak, 1 / softmax.total};
      }
      for (int t = 0; t < count; ++t, ++frame_count_) {
        frame_ = block[t];
        normaliser_ = P::kIsLog ? std::log(frame_.inverse_total) : frame_.inverse_total;
        if (spans_.is_full()) collect_spans();
        if (frame_count_ % 16 == 15 && options_.prune < HUGE_VAL) drop_old_variants();
        if (frame_count_ % 2 && options_.spellings && size_ == width_) drop_repeated_texts();
        stay();
        extend(kernel);
        if (candidate_count_) admit();
        now_.swap(next_);
      }
    }
    return true;
  }

  std::vector<Found> best(int count) override {
    std::vector<Found> found;
    found.reserve(size_);
    double best_estimate = -HUGE_VAL, its_score = HUGE_VAL;
    for (int slot = 1; slot <= size_; ++slot) {
      if (now_[slot].total() == P::kZero) continue;
      const double applied = scorer_ ? words_[slot].applied : 0;
      const double ctc = P::to_log(now_[slot].total()) + log_scale_ - applied;
      const auto words = scorer_ ? scorer_->finish(words_[slot].context) : Final{};
      const double score = ctc + words.score;
      if (score == -HUGE_VAL) continue;
      found.push_back({score, ctc, words.lm_score, slot});
      if (score - words.charge > best_estimate) {
        best_estimate = score - words.charge;
        its_score = score;
      }
    }
    if (options_.prune < HUGE_VAL) {
      // Pruning also drops a hypothesis that leads only because its final score has no charge for
      // unknown words.
      const auto leads = [&](const Found& each) { return each.score > its_score; };
      found.erase(std::remove_if(found.begin(), found.end(), leads), found.end());
    }
    const auto end = found.begin() + std::min<size_t>(count, found.size());
    std::partial_sort(found.begin(), end, found.end(), [](const Found& a, const Found& b) {
      return a.score != b.score ? a.score > b.score : a.spans < b.spans;
    });
    found.erase(end, found.end());
    if (spans_.is_full()) collect_spans();
    spans_.reserve(found.size());
    for (Found& each : found) {  // so far `spans` has held the slot
      each.spans = spans_.keep(spans_.add(now_[each.spans].best_path().last));
    }
    return found;
  }

  const SpanStore& spans() const override { return spans_; }

 private:
  static constexpr int kPadding = FrameKernel::kPadding, kLongestBlock = 8;

  static constexpr bool kHasLevels = Scorer<Lm>::kHasLevels;

  using Context = typename Scorer<Lm>::Context;

  struct Words {
    Context context;
    uint64_t future;
    double applied;     // the logarithm of the product of the prefix's factors
    double secure;      // the factor that takes back what is at stake
    Ceilings ceilings;  // as factors
  };

  // The frame.

  double emission(const Frame& frame, int label) const {
    return P::kIsLog ? frame.logit(label) + normaliser_ : frame.probability(label);
  }

  // Fills labels_ with the classes whose term is at least this, and returns their count.
  int find_labels(const FrameKernel& kernel, double least) {
    if (!P::kIsLog) return kernel.find(frame_.terms, options_.classes, least, labels_.data());
    for (int label = 0; label < options_.classes; ++label) row_[label] = frame_.logit(label);
    return doubles().find(row_.data(), options_.classes, least, labels_.data());
  }

  const FrameKernel& doubles() const { return kernels_.float64.frame; }

  // The three stages of a frame.

  // Moves each prefix of the beam to next_, and makes it a contender.
  void stay() {
    spans_.reserve(size_);
    // With these in locals, the compiler need not read them again after each store.
    const Frame frame = frame_;
    const int32_t size = size_, time = frame_count_;
    const double blank = emission(frame, options_.blank), blank_logit = frame.logit(options_.blank);
    double lowest = HUGE_VAL, highest = P::kZero;
    for (ptrdiff_t slot = 1; slot <= size; ++slot) {
      const Prefix& prefix = prefixes_[slot];
      const State &own = now_[slot], &parent = now_[prefix.parent];
      const double total = own.total(), probability = frame.probability(prefix.label);
      const double entering = P::times(parent.before(prefix.repeat), prefix.factor);
      const double in_blank = P::times(total, blank);
      const double in_label =
          P::times(P::plus(own.sums[State::kInLabel], entering), emission(frame, prefix.label));
      const double score = P::plus(in_blank, in_label);
      lowest = std::min(lowest, score);
      highest = std::max(highest, total);

      const Path &best = own.best_path(), &held = own.paths[1];
      const Path& entered = parent.path_before(prefix.repeat);
      const double blank_score = best.score + blank_logit;
      const double label_score = std::max(held.score, entered.score) + frame.logit(prefix.label);
      const bool enters = entered.score > held.score;
      const Span fresh = {0, prefix.label, time, time, spans_.add(entered.last, enters)};
      const Span* const choices[] = {&held.last, &fresh};
      const Span& span = *choices[enters];
      next_[slot] = {
          {score, in_blank, in_label},
          {{blank_score, best.last},
           {label_score,
            {span.probability + probability, span.label, span.start, time + 1, span.before}}},
          label_score > blank_score};
      scores_[slot - 1] = score;
      reach_[0][slot - 1] = total;
    }
    threshold_ = size_ < width_ ? P::kZero : lowest;
    highest_reach_[0] = highest;
    if (P::needs_rescaling(highest)) {
      rescale(highest);
      stay();
    }
  }

  // Makes a contender of each extension that is above the threshold.
  void extend(const FrameKernel& kernel) {
    candidate_count_ = 0;
    if (scorer_) reach_with_ceilings();
    int likeliest = options_.blank;
    if (frame_.logit(likeliest) < 0) {
      // With the likeliest label, each prefix has two contenders and the better one is a bound.
      find_labels(kernel, P::kOne);
      likeliest = labels_[labels_[0] == options_.blank];  // the blank's term may round to 1
      extend_by(likeliest);
    }
    if (has_anchor_) keep_anchor(likeliest);
    if (likeliest != options_.blank && size_ == width_) raise_threshold_by_pairs();
    double most = P::times(highest_reach_[0], normaliser_);
    if (scorer_) {
      most = std::max(most, P::times(highest_reach_[1], normaliser_));
      most = P::times(most, P::above(scorer_->highest_gain()));
    }
    const double least = std::max(least_term_, P::over(threshold_, most));
    const int count = least <= P::kOne ? find_labels(kernel, least) : 0;
    for (int i = 0; i < count; ++i) {
      if (labels_[i] == options_.blank || labels_[i] == likeliest) continue;
      if (candidate_count_ > 2 * width_) cull();
      extend_by(labels_[i]);
    }
  }

  // Gives the surviving extensions the slots of the prefixes that did not survive, or new slots.
  void admit() {
    vacant_count_ = 0;
    if (size_ + candidate_count_ > width_) cull();
    const int count = candidate_count_, old_size = size_;
    if (!count) return;
    resize(old_size + count - vacant_count_);
    for (int slot = old_size + 1; slot <= size_; ++slot) vacant_[vacant_count_++] = slot;
    spans_.reserve(count);
    // A parent's slot may be given away, so all children are made before any is placed.
    for (int i = 0; i < count; ++i) {
      const auto [slot, label] = candidates_[i];
      const Prefix& parent = prefixes_[slot];
      const bool repeat = parent.label == label;
      double factor = P::kOne;
      if (scorer_) {
        Context context;
        const double step = P::limit(scorer_->advance(words_[slot].context, label, context));
        new_words_[i] = with_ceilings(context, words_[slot].applied + step);
        factor = P::from_log(step);
      }
      const uint64_t hash = hash_with(parent.hash, label);
      const uint64_t recent = parent.recent << 8 ^ hash_with(0, label);
      new_prefixes_[i] = {hash, parent.hash, recent, 0, factor, label, 0, repeat};
      const Path& from = now_[slot].path_before(repeat);
      const double entering = P::times(now_[slot].before(repeat), emission(frame_, label));
      const double score = P::times(entering, factor);
      if (options_.spellings) new_texts_[i] = text_with(texts_[slot], options_.spellings[label]);
      const Span span = {frame_.probability(label), label, frame_count_, frame_count_ + 1,
                         spans_.add(from.last)};
      next_[vacant_[i]] = {{score, P::kZero, score},
                           {now_[0].paths[0], {from.score + frame_.logit(label), span}},
                           true};
    }
    for (int i = 0; i < count; ++i) prefixes_[vacant_[i]] = new_prefixes_[i];
    for (int i = 0; scorer_ && i < count; ++i) words_[vacant_[i]] = new_words_[i];
    for (int i = 0; options_.spellings && i < count; ++i) texts_[vacant_[i]] = new_texts_[i];
    link();
  }

  // Contenders. scores_ has those of the beam's own prefixes, and then those of candidates_.

  // A child that is in the beam has had its parent's term already.
  bool has_child(const Prefix& prefix, int label) {
    const bool may_have = prefix.children >> label % 64 & 1;
    if (options_.classes <= 64) return may_have;
    return may_have && slot_of(hash_with(prefix.hash, label));
  }

  void extend_by(int label) {
    const double emitted = emission(frame_, label);
    const LabelBound* const token = scorer_ ? &scorer_->bound(label) : nullptr;
    const double most = token ? P::times(emitted, P::above(token->gain)) : emitted;
    const int kind = token && token->ends_word;
    if (!(P::times(highest_reach_[kind], most) > threshold_)) return;
    int count =
        doubles().find(reach_[kind].data(), size_, P::over(threshold_, most), slots_.data());
    // A tight bound ranks a contender about as well as its score, which only a survivor then needs.
    const bool by_bound = kHasLevels && token->is_tight;
    if (token && token->first_byte && !by_bound) {
      count = without_strays(count, *token, kHasLevels ? most : emitted);
    }
    int added = candidate_count_;
    for (int i = 0; i < count; ++i) {
      const int slot = slots_[i] + 1;
      const Prefix& prefix = prefixes_[slot];
      const bool is_new = !has_child(prefix, label);
      double score = now_[slot].before(prefix.label == label);
      if (by_bound && !(words_[slot].ceilings.next_bytes & token->first_byte)) {
        score = P::times(P::times(score, most), astray(words_[slot].ceilings, *token));
      } else {
        score = P::times(score, emitted);
        if (token) score = P::times(score, factor_of(words_[slot], label));
      }
      candidates_[added] = {slot, label};
      scores_[size_ + added] = score;
      added += is_new & (score > threshold_);
    }
    candidate_count_ = added;
  }

  // For when each prefix of a full beam has at most one candidate.
  void raise_threshold_by_pairs() {
    std::copy_n(scores_.data(), size_, scratch_[0].data());
    for (int i = 0; i < candidate_count_; ++i) {
      double& better = scratch_[0][candidates_[i].slot - 1];
      better = std::max(better, scores_[size_ + i]);
    }
    threshold_ = HUGE_VAL;
    for (int i = 0; i < size_; ++i) threshold_ = std::min(threshold_, scratch_[0][i]);
  }

  // Drops the candidates that are not among the `beam` best contenders, and lists as vacant the
  // slots that are not. Of equal contenders, the earlier ones survive.
  void cull() {
    const int count = size_ + candidate_count_;
    std::copy_n(scores_.data(), count, scratch_[0].data());
    const double cut = doubles().kth_largest(scratch_[0].data(), scratch_[1].data(), count, width_);
    int ties = width_;
    for (int i = 0; i < count; ++i) ties -= scores_[i] > cut;
    const auto survives = [&](double score) {
      const bool tied = (score == cut) & (ties > 0);
      ties -= tied;
      return (score > cut) | tied;
    };
    int vacant = 0, kept = 0;
    for (int slot = 1; slot <= size_; ++slot) {
      vacant_[vacant] = slot;
      vacant += !survives(scores_[slot - 1]);
    }
    for (int i = size_; i < count; ++i) {
      const double score = scores_[size_ + kept] = scores_[i];
      candidates_[kept] = candidates_[i - size_];
      kept += survives(score);
    }
    vacant_count_ = vacant;
    candidate_count_ = kept;
    threshold_ = cut;
  }

  // The words.

  Words with_ceilings(const Context& context, double applied) const {
    Ceilings ceilings = scorer_->ceilings(context);
    for (double* each : {&ceilings.within_word, &ceilings.ending_word, &ceilings.astray}) {
      *each = P::above(*each);
    }
    const uint64_t future = scorer_->future(context);
    return {context, future, applied, has_anchor_ ? secure(context) : P::kOne, ceilings};
  }

  // Most prefixes of a beam differ only long ago, and the next frame tries the same labels again.
  double factor_of(Words& words, int label) {
    const uint64_t hash = hash_with(words.future, label);
    Remembered& known = remembered_[hash % kRemembered];
    if (known.key != hash + utterance_) {
      Context context;
      const double step = scorer_->advance(words.context, label, context);
      known = {hash + utterance_, P::from_log(P::limit(step))};
    }
    return known.factor;
  }

  double secure(const Context& context) const {
    const double at_stake = scorer_->at_stake(context);
    return at_stake == 0 ? P::kOne : P::from_log(P::limit(-at_stake));
  }

  // The next anchor is a prefix that stays, or the present one with the frame's likeliest label.
  // It gets an infinite score as a contender.
  void keep_anchor(int likeliest) {
    int anchor = 1, staying = 1;
    double highest = P::kZero, best = P::kZero;
    for (int slot = 1; slot <= size_; ++slot) {
      const double now = P::times(now_[slot].total(), words_[slot].secure);
      const double next = P::times(scores_[slot - 1], words_[slot].secure);
      anchor = now > highest ? slot : anchor;
      staying = next > best ? slot : staying;
      highest = std::max(highest, now);
      best = std::max(best, next);
    }
    int contender = staying - 1;
    if (likeliest != options_.blank && !has_child(prefixes_[anchor], likeliest)) {
      Context context;
      const double step = P::limit(scorer_->advance(words_[anchor].context, likeliest, context));
      const double entering = now_[anchor].before(prefixes_[anchor].label == likeliest);
      const double score =
          P::times(P::times(entering, emission(frame_, likeliest)), P::from_log(step));
      if (P::times(score, secure(context)) > best) {
        int place = 0;
        while (place < candidate_count_ && candidates_[place].slot != anchor) ++place;
        candidates_[place] = {anchor, likeliest};
        candidate_count_ = std::max(candidate_count_, place + 1);
        contender = size_ + place;
      }
    }
    scores_[contender] = HUGE_VAL;
  }

  double astray(const Ceilings& ceilings, const LabelBound& token) const {
    if (!kHasLevels) return ceilings.astray;
    return P::times(ceilings.astray, levels_[ceilings.levels[token.word]]);
  }

  // Most labels continue no known word. This takes from slots_ the prefixes that cannot pay for it.
  int without_strays(int count, const LabelBound token, double emitted) {
    int kept = 0;
    for (int i = 0; i < count; ++i) {
      const int slot = (slots_[kept] = slots_[i]) + 1;
      const Ceilings& ceilings = words_[slot].ceilings;
      const double most = P::times(P::times(now_[slot].total(), emitted), astray(ceilings, token));
      kept += bool(ceilings.next_bytes & token.first_byte) | (most > threshold_);
    }
    return kept;
  }

  void reach_with_ceilings() {
    double within = P::kZero, ending = P::kZero;
    for (int slot = 1; slot <= size_; ++slot) {
      const double total = now_[slot].total();
      const Ceilings& ceilings = words_[slot].ceilings;
      within = std::max(within, reach_[0][slot - 1] = P::times(total, ceilings.within_word));
      ending = std::max(ending, reach_[1][slot - 1] = P::times(total, ceilings.ending_word));
    }
    highest_reach_[0] = within;
    highest_reach_[1] = ending;
  }

  // Upkeep.

  // Prefixes that differ only long ago keep their ratio from now on. On a long recording such near
  // ties would fill the beam, and leave no room for the present. So each group keeps only `nbest`.
  void drop_old_variants() {
    keep_of_each_group(options_.nbest, [&](int slot) {
      return hash_with(prefixes_[slot].recent, now_[slot].best_path().last.start);
    });
  }

  // Prefixes that differ only in their spaces or pieces would leave an n-best with few texts.
  void drop_repeated_texts() {
    keep_of_each_group(1, [&](int slot) { return hash_with(texts_[slot], prefixes_[slot].label); });
  }

  // A group's prefixes have one key, and get the same from the scorer for any continuation.
  template <class Key>
  void keep_of_each_group(int count, Key key) {
    variants_.clear();
    for (int slot = 1; slot <= size_; ++slot) {
      const uint64_t future = scorer_ ? words_[slot].future : 0;
      variants_.emplace_back(key(slot) + future, -now_[slot].total(), slot);
    }
    std::sort(variants_.begin(), variants_.end());
    for (int i = count; i < size_; ++i) {
      const auto [group, score, slot] = variants_[i];
      if (group == std::get<0>(variants_[i - count])) now_[slot] = now_[0];
    }
  }

  // Finds each prefix's parent and children.
  void link() {
    std::memset(table_.data(), 0, (table_mask_ + 1) * sizeof table_[0]);
    for (int slot = 1; slot <= size_; ++slot) {
      size_t place = prefixes_[slot].hash & table_mask_;
      while (table_[place]) place = (place + 1) & table_mask_;
      table_[place] = slot;
      prefixes_[slot].children = 0;
    }
    for (int slot = 1; slot <= size_; ++slot) {
      Prefix& prefix = prefixes_[slot];
      prefix.parent = slot_of(prefix.parent_hash);
      prefixes_[prefix.parent].children |= uint64_t(1) << prefix.label % 64;
    }
  }

  int slot_of(uint64_t hash) {
    prefixes_[0].hash = hash;  // an empty place then ends the probing as a match does
    size_t place = hash & table_mask_;
    while (prefixes_[table_[place]].hash != hash) place = (place + 1) & table_mask_;
    return table_[place];
  }

  void rescale(double best) {
    log_scale_ += P::to_log(best);
    for (int slot = 1; slot <= size_; ++slot) {
      for (double& sum : now_[slot].sums) sum = P::over(sum, best);
    }
  }

  void collect_spans() {
    for (int slot = 1; slot <= size_; ++slot) {
      for (Path& path : now_[slot].paths) path.last.before = spans_.keep(path.last.before);
    }
    spans_.empty_nursery();
  }

  // Memory follows the prefixes that exist, so a beam that is never filled costs nothing.
  void resize(int size) {
    if (size == size_) return;
    for (table_mask_ = 15; table_mask_ < 8 * size_t(size);) table_mask_ = 2 * table_mask_ + 1;
    grow(table_, table_mask_ + 1);
    size_ = size;
    if (size <= capacity_) return;
    capacity_ = std::min(width_, std::max(2 * size, 128));
    const size_t slots = capacity_ + 1;
    // Before a cull there are at most 2 * beam candidates, and then those of one more label.
    const size_t candidates =
        std::min(size_t(capacity_) * options_.classes, 2 * size_t(width_) + slots);
    const size_t newcomers = std::min<size_t>(candidates, width_);
    now_.resize(slots);
    next_.resize(slots);
    prefixes_.resize(slots);
    slots_.resize(slots);
    vacant_.resize(slots + newcomers);
    new_prefixes_.resize(newcomers);
    words_.resize(scorer_ ? slots : 0);
    new_words_.resize(scorer_ ? newcomers : 0);
    texts_.resize(options_.spellings ? slots : 0);
    new_texts_.resize(options_.spellings ? newcomers : 0);
    candidates_.resize(candidates);
    for (auto& reach : reach_) reach.resize(slots + kPadding);
    for (auto* numbers : {&scores_, scratch_, scratch_ + 1}) {
      numbers->resize(slots + candidates + kPadding);
    }
  }

  const SearchOptions options_;
  const InstructionSet& kernels_;
  const Scorer<Lm>* const scorer_;
  const bool has_anchor_;
  const int width_;  // the beam, and the anchor
  const double least_term_;
  struct Remembered {
    uint64_t key;
    double factor;
  };
  static constexpr size_t kRemembered = 1024;
  std::vector<Remembered> remembered_ = std::vector<Remembered>(scorer_ ? kRemembered : 0);
  uint64_t utterance_ = 0;  // It is in the keys, so that no rounding passes from one to the next.
  std::vector<double> levels_;  // as factors

  int32_t frame_count_ = 0;
  double log_scale_ = 0;  // the logarithm of what all probabilities have been divided by
  int size_ = 0, capacity_ = 0;
  std::vector<State> now_, next_;
  std::vector<Prefix> prefixes_, new_prefixes_;
  std::vector<Words> words_, new_words_;
  std::vector<uint64_t> texts_, new_texts_;
  std::vector<int32_t> table_;  // of slots, by hash
  size_t table_mask_ = 0;
  std::vector<std::tuple<uint64_t, double, int32_t>> variants_;
  SpanStore spans_;

  const int block_frames_;
  std::vector<double> terms_;  // floats, if the logits are
  Frame frame_;
  double normaliser_;
  std::vector<double> row_;
  std::vector<int32_t> labels_, slots_;

  // A prefix's reach is its probability times its ceiling, for each kind of label.
  std::vector<double> reach_[2];
  double highest_reach_[2];
  double threshold_;  // at least `beam` contenders reach it, unless it is zero
  std::vector<double> scores_, scratch_[2];
  std::vector<Extension> candidates_;
  std::vector<int32_t> vacant_;
  int candidate_count_, vacant_count_;
};

template <class Lm>
std::unique_ptr<Search> make_with(const Scorer<Lm>* scorer, const SearchOptions& options,
                                  const InstructionSet& kernels) {
  if (options.prune <= Linear::kWidestPrune &&
      (!scorer || scorer->largest_bonus() <= Linear::kLargestBonus)) {
    return std::make_unique<BeamSearch<Linear, Lm>>(options, scorer, kernels);
  }
  return std::make_unique<BeamSearch<Logarithmic, Lm>>(options, scorer, kernels);
}

}  // namespace

std::unique_ptr<Search> Search::make(const SearchOptions& options, const InstructionSet& kernels) {
  if (!options.scorer) return make_with<NoLm>(nullptr, options, kernels);
  return std::visit([&](const auto& scorer) { return make_with(&scorer, options, kernels); },
                    *options.scorer);
}

}  // namespace xb
