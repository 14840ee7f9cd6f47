// The most probable alignment of one utterance, summed in double precision.
//
// The scores are saved once per segment of frames. The way back recomputes each segment, and only
// for the slots from which the path can have come, so memory grows with L * sqrt(T), not L * T.

template <class R>
class Viterbi {
 public:
  static size_t workspace_bytes(const Utterance& utterance) {
    Arena arena(nullptr);
    Viterbi(arena, utterance);
    return arena.used();
  }

  static double run(const Utterance& utterance, char* workspace, int32_t* states,
                    double* log_probabilities) {
    Arena arena(workspace);
    return Viterbi(arena, utterance).align(states, log_probabilities);
  }

 private:
  using N = Lanes<double>;
  using Real = N::Real;
  static constexpr int W = N::kWidth;
  static constexpr double kNever = -__builtin_inf();
  // Below this, a sum in double precision rounds away differences that could decide the path.
  static constexpr double kLowestScore = -1e8;

  struct Slots {  // label i and the blank before it
    Real blank, label;
  };

  Viterbi(Arena& arena, const Utterance& utterance)
      : utterance_(utterance), vectors_(utterance.label_count / W + 1) {
    const size_t vectors = vectors_, frames = utterance.frames;
    // Doubles while that shrinks the saved frames by more than it grows the recomputed ones.
    while (2 * segment_ * window(2 * segment_) < frames / segment_ * vectors) segment_ *= 2;
    log_totals_ = arena.take<double>(frames);
    classes_ = arena.take<int32_t>(vectors * W);
    skip_costs_ = arena.take<Real>(vectors);
    slots_ = arena.take<Slots>(vectors);
    saved_ = arena.take<Slots>(divide_up(utterance.frames, segment_) * vectors);
    history_ = arena.take<Slots>(segment_ * window(segment_));
  }

  size_t window(int segment) const { return smaller(vectors_, segment / W + 3); }

  const R* logits(int frame) const {
    return reinterpret_cast<const R*>(utterance_.logits + frame * utterance_.logits_stride);
  }

  bool prepare() {
    R shift = 0;
    for (int t = 0; t < utterance_.frames; ++t) {
      const R total =
          RowSoftmax<R>::shifted_total({logits(t), nullptr, 2048, 0}, utterance_.classes, shift);
      if (total != total) return false;
      log_totals_[t] = __builtin_log(total) + shift * Exponential<double>::kLn2;
    }
    for (int i = 0; i < vectors_ * W; ++i) {
      classes_[i] = i < utterance_.label_count ? utterance_.labels[i] : utterance_.blank;
      skip_costs_[i / W][i % W] = i > 0 && classes_[i] == classes_[i - 1] ? kNever : 0;
    }
    for (int k = 0; k < vectors_; ++k) slots_[k] = {N::all(kNever), N::all(kNever)};
    slots_[0].blank[0] = 0;
    return true;
  }

  template <int... kLane>
  static XB_INLINE Real gather(const R* row, const int32_t* at, std::integer_sequence<int, kLane...>) {
    typedef R Narrow __attribute__((vector_size(W * sizeof(R))));
    return __builtin_convertvector(Narrow{row[at[kLane]]...}, Real);
  }

  // Every path takes each frame once, so the logits need no normalising to be compared.
  void advance(int frame, Range range) {
    const int slack = utterance_.frames - utterance_.label_count;
    range = range.within({larger(0, frame - slack) / W, frame / W + 1});
    const R* const row = logits(frame);
    const Real blank = N::all(row[utterance_.blank]);
    Slots* const slots = slots_;
    const Real* const skip_costs = skip_costs_;
    const int32_t* const classes = classes_;
    Real before = range.first ? slots[range.first - 1].label : N::all(kNever);
    for (int k = range.first; k < range.end; ++k) {
      const Slots now = slots[k];
      const Real previous = N::left_neighbours(before, now.label);
      before = now.label;
      const Real best = N::max(N::max(now.label, now.blank), previous + skip_costs[k]);
      slots[k] = {N::max(now.blank, previous) + blank,
                  best + gather(row, classes + k * W, std::make_integer_sequence<int, W>())};
    }
  }

  // `slots` starts at vector `first`.
  static double score(const Slots* slots, int first, int state) {
    if (state < 0) return kNever;
    const Slots& vector = slots[state / 2 / W - first];
    return state % 2 ? vector.label[state / 2 % W] : vector.blank[state / 2 % W];
  }

  // Of equally good ways into `state`, the one from the latest state.
  int predecessor(const Slots* slots, int first, int state) const {
    const bool may_skip = state % 2 && skip_costs_[state / 2 / W][state / 2 % W] == 0;
    int best = state;
    for (int other = state - 1; other >= state - 1 - may_skip; --other) {
      if (score(slots, first, other) > score(slots, first, best)) best = other;
    }
    return best;
  }

  static void copy(const Slots* from, Slots* to, int count) {
    __builtin_memcpy(to, from, count * sizeof(Slots));
  }

  double align(int32_t* states, double* log_probabilities) {
    if (!prepare()) return kUnresolved;
    const int frames = utterance_.frames;
    for (int t = 0; t < frames; ++t) {
      if (t % segment_ == 0) copy(slots_, saved_ + size_t(t / segment_) * vectors_, vectors_);
      advance(t, {0, vectors_});
    }
    int state = predecessor(slots_, 0, 2 * utterance_.label_count);
    if (!(score(slots_, 0, state) > kLowestScore)) return kUnresolved;

    double total = 0;
    for (int end = frames; end > 0;) {
      const int start = (end - 1) / segment_ * segment_;
      const Range range = {larger(0, state / 2 - (end - start)) / W, state / 2 / W + 1};
      const size_t width = range.size();
      const int edge = larger(0, range.first - 1);
      copy(saved_ + size_t(start / segment_) * vectors_ + edge, slots_ + edge, range.end - edge);
      for (int t = start; t < end; ++t) {
        copy(slots_ + range.first, history_ + (t - start) * width, width);
        advance(t, range);
      }
      for (; end > start; --end) {
        const int t = end - 1, v = state % 2 ? classes_[state / 2] : utterance_.blank;
        states[t] = state;
        total -= log_probabilities[t] = smaller(0.0, logits(t)[v] - log_totals_[t]);
        state = predecessor(history_ + (t - start) * width, range.first, state);
      }
    }
    return total;
  }

  const Utterance& utterance_;
  int vectors_, segment_ = 16;
  double* log_totals_;
  int32_t* classes_;
  Real* skip_costs_;
  Slots *slots_, *saved_, *history_;
};
