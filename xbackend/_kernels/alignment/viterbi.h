// The most probable alignment of one utterance. With x a frame's logits, in double precision:
//
//   blank'[i] = x(blank)   + max(blank[i], label[i-1])
//   label'[i] = x(label i) + max(label[i], blank[i], label[i-1] unless label i repeats it)
//
// A blank may be a gap, which also takes speech that the target leaves out. In place of x(blank) it
// scores max(x(blank), max(x) - penalty). So gaps add no states, and silence costs the same in a
// gap as outside one, which leaves a path no reason to stretch its labels over a pause.
//
// The scores are saved once per segment of frames. The way back recomputes each segment, and only
// for the slots from which the path can have come, so memory grows with L * sqrt(T), not L * T.

// A score is one double, or for logits of any size an ExactSum whose last digit is the fraction.
template <class R, int kDigits>
class Viterbi {
 public:
  static size_t workspace_bytes(const Utterance& utterance) {
    Arena arena{nullptr};
    Viterbi(arena, utterance);
    return arena.used;
  }

  static double run(const Utterance& utterance, char* workspace, int32_t* states,
                    double* log_probabilities) {
    Arena arena{workspace};
    return Viterbi(arena, utterance).align(states, log_probabilities);
  }

 private:
  using N = Lanes<double>;
  using Real = N::Real;
  using Score = ExactSum<kDigits>;
  static constexpr int W = N::kWidth;
  static constexpr bool kWide = kDigits > 1;
  static constexpr double kNever = -__builtin_inf();
  // Below this, a sum in double precision rounds away differences that could decide the path.
  static constexpr double kLowestScore = kWide ? kNever : -1e8;

  struct Slots {  // label i and the blank before it
    Score blank, label;
  };

  Viterbi(Arena& arena, const Utterance& utterance)
      : utterance_(utterance), vectors_(utterance.label_count / W + 1) {
    const size_t vectors = vectors_, frames = utterance.frames;
    // A segment doubles while that saves more memory in `saved_` than it costs in `history_`.
    while (2 * segment_ * window(2 * segment_) < frames / segment_ * vectors) segment_ *= 2;
    log_totals_ = arena.take<double>(frames);
    peaks_ = arena.take<R>(kWide || utterance.gaps ? frames : 0);
    classes_ = arena.take<int32_t>(vectors * W);
    distinct_ = arena.take<int32_t>(vectors * W);
    table_ = arena.take<Real>(utterance.classes);
    skip_costs_ = arena.take<Real>(vectors);
    gaps_ = arena.take<N::Int>(utterance.gaps ? vectors : 0);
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
      const auto sum_of = kWide ? RowSoftmax<R>::relative_total : RowSoftmax<R>::shifted_total;
      const R total = sum_of({logits(t), nullptr, utterance_.logits_stride, 0}, utterance_.classes,
                             kWide ? peaks_[t] : shift).total;
      if (total != total) return false;
      log_totals_[t] = __builtin_log(total) + shift * Exponential<double>::kLn2;
      if (!kWide && utterance_.gaps) peaks_[t] = RowSoftmax<R>::peak(logits(t), utterance_.classes);
    }
    for (int i = 0; i < vectors_ * W; ++i) {
      classes_[i] = i < utterance_.label_count ? utterance_.labels[i] : utterance_.blank;
      skip_costs_[i / W][i % W] = i > 0 && classes_[i] == classes_[i - 1] ? kNever : 0;
      if (!utterance_.gaps) continue;
      gaps_[i / W][i % W] = i <= utterance_.label_count && utterance_.gaps[i] ? -1 : 0;
    }
    for (int i = 0; i < vectors_ * W; ++i) table_[classes_[i]] = Real{};
    for (int i = 0; i < vectors_ * W; ++i) {
      Real& listed = table_[classes_[i]];
      if (listed[0] == 0) distinct_[distinct_count_++] = classes_[i];
      listed[0] = 1;
    }
    for (int k = 0; k < vectors_; ++k) slots_[k] = {Score::of(kNever), Score::of(kNever)};
    slots_[0].blank.digits[0][0] = 0;
    return true;
  }

  XB_INLINE Score score_of(Real logits) const {
    if constexpr (!kWide) return {{logits}};
    const N::Int possible = logits > kNever;
    Real rest = N::where(possible, logits) * kDigitScale;
    Score score = Score::take(rest, *utterance_.digits);
    score.digits[kDigits - 1] += rest;
    return Score::select(possible, score, Score::of(kNever));
  }

  // Whether a gap does better on this frame with the likeliest class than with the blank.
  bool is_speech(int frame) const {
    return double(peaks_[frame]) - logits(frame)[utterance_.blank] > utterance_.gap_penalty;
  }

  Score gap_score(int frame) const {
    const bool speech = is_speech(frame);
    return score_of(N::all(speech ? peaks_[frame] : logits(frame)[utterance_.blank])) +
           score_of(N::all(speech ? -utterance_.gap_penalty : 0));
  }

  // Takes kFrames frames, 1 or W, in one pass over the slots. Every path takes each frame once, so
  // the logits need no normalising to be compared.
  template <int kFrames>
  void advance(int frame, Range range) {
    const int slack = utterance_.frames - utterance_.label_count;
    range = range.within({larger(0, frame - slack) / W, (frame + kFrames - 1) / W + 1});
    const R* const row = logits(frame);
    Real* const table = table_;
    for (int u = 0; kFrames > 1 && u < distinct_count_; ++u) {
      XB_UNROLL for (int f = 0; f < kFrames; ++f)
        table[distinct_[u]][f] = logits(frame + f)[distinct_[u]];
    }
    Slots* const slots = slots_;
    const Real* const skip_costs = skip_costs_;
    const int32_t* const classes = classes_;
    const N::Int* const gaps = utterance_.gaps ? gaps_ : nullptr;
    Score blanks[kFrames], in_gaps[kFrames], mixed[kFrames], before[kFrames];
    for (int f = 0; gaps && f < kFrames; ++f) in_gaps[f] = gap_score(frame + f);
    XB_UNROLL for (int f = 0; f < kFrames; ++f) {
      blanks[f] = score_of(N::all(logits(frame + f)[utterance_.blank]));
      before[f] = range.first ? slots[range.first - 1].label : Score::of(kNever);
    }
    for (ptrdiff_t k = range.first; k < range.end; ++k) {
      const Score* between_labels = blanks;
      if (gaps && N::any(gaps[k])) {
        XB_UNROLL for (int f = 0; f < kFrames; ++f)
          mixed[f] = Score::select(gaps[k], in_gaps[f], blanks[f]);
        between_labels = mixed;
      }
      Real labels[kFrames] = {};
      XB_UNROLL for (int i = 0; i < W; ++i) {
        if constexpr (kFrames == 1) labels[0][i] = row[classes[k * W + i]];
        else labels[i] = table[classes[k * W + i]];
      }
      if constexpr (kFrames > 1) N::transpose(labels);
      Slots now = slots[k];
      XB_UNROLL for (int f = 0; f < kFrames; ++f) {
        const Score previous = Score::left_neighbours(before[f], now.label);
        Score skipping = previous;
        skipping.digits[0] += skip_costs[k];
        before[f] = now.label;
        now = {Score::max(now.blank, previous) + between_labels[f],
               Score::max(Score::max(now.label, now.blank), skipping) + score_of(labels[f])};
      }
      slots[k] = now;
    }
  }

  // `slots` starts at vector `first`.
  static Score score(const Slots* slots, int first, int state) {
    if (state < 0) return Score::of(kNever);
    const Slots& vector = slots[state / 2 / W - first];
    return (state % 2 ? vector.label : vector.blank).lane(state / 2 % W);
  }

  // Of equally good ways into `state`, the one from the latest state.
  int predecessor(const Slots* slots, int first, int state) const {
    const bool may_skip = state % 2 && skip_costs_[state / 2 / W][state / 2 % W] == 0;
    int best = state;
    for (int other = state - 1; other >= state - 1 - may_skip; --other) {
      if (score(slots, first, other).lead_over(score(slots, first, best))[0] > 0) best = other;
    }
    return best;
  }

  // The log-probability of the path's state on a frame. It notes whether the frame is left out.
  double take_frame(int frame, int state) const {
    const bool left_out =
        utterance_.gaps && state % 2 == 0 && utterance_.gaps[state / 2] && is_speech(frame);
    if (utterance_.gaps) utterance_.left_out[frame] = left_out;
    const int v = state % 2 ? classes_[state / 2] : utterance_.blank;
    const double logit =
        double(left_out ? peaks_[frame] : logits(frame)[v]) - (kWide ? peaks_[frame] : 0);
    return smaller(0.0, logit - log_totals_[frame]) - (left_out ? utterance_.gap_penalty : 0);
  }

  double align(int32_t* states, double* log_probabilities) {
    const int frames = utterance_.frames;
    for (int t = 0; t < frames; ++t) states[t] = -1;
    if (!prepare()) return kUnresolved;
    for (int t = 0; t < frames;) {
      if (t % segment_ == 0) copy(slots_, saved_ + size_t(t / segment_) * vectors_, {0, vectors_});
      constexpr int kChunk = kWide ? 1 : W;
      const bool whole_chunk = t + kChunk <= frames;
      whole_chunk ? advance<kChunk>(t, {0, vectors_}) : advance<1>(t, {0, vectors_});
      t += whole_chunk ? kChunk : 1;
    }
    int state = predecessor(slots_, 0, 2 * utterance_.label_count);
    if (!(score(slots_, 0, state).digits[0][0] > kLowestScore)) return kUnresolved;

    double total = 0;
    for (int end = frames; end > 0;) {
      const int start = (end - 1) / segment_ * segment_;
      const Range range = {larger(0, state / 2 - (end - start)) / W, state / 2 / W + 1};
      const size_t width = range.size();
      copy(saved_ + size_t(start / segment_) * vectors_, slots_,
           {larger(0, range.first - 1), range.end});
      for (int t = start; t < end; ++t) {
        copy(slots_ + range.first, history_ + (t - start) * width, {0, range.size()});
        advance<1>(t, range);
      }
      for (; end > start; --end) {
        const int t = end - 1;
        states[t] = state;
        total -= log_probabilities[t] = take_frame(t, state);
        state = predecessor(history_ + (t - start) * width, range.first, state);
      }
    }
    return total;
  }

  const Utterance& utterance_;
  int vectors_, segment_ = 16, distinct_count_ = 0;
  double* log_totals_;  // of each frame's exp(logits), or if wide of exp(logits - peak)
  R* peaks_;
  int32_t *classes_, *distinct_;
  Real* table_;  // by class, the logits of a chunk's frames
  Real* skip_costs_;
  N::Int* gaps_;  // a mask of the blanks that are gaps
  Slots *slots_, *saved_, *history_;
};
