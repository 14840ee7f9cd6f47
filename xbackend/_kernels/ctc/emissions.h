// From logits to probabilities, and from posteriors to the gradient, W frames (a chunk) at a time.
//
// A chunk's table has one vector per column, whose lanes are the frames. Handing each label its
// class's probability, and summing the posteriors of a class, are then vector transposes in place
// of gathers and scatters.
//
// With few classes ("dense") each class is a column and the softmax runs down the table. With many,
// the columns are the target's classes and the softmax runs along each frame.

template <class R>
class Emissions : public Frames<R> {
  XB_USING_FRAMES;

 public:
  using N = Lanes<R>;
  using Real = typename N::Real;
  using Int = typename N::Int;
  using Exp = Exponential<R>;
  static constexpr int W = N::kWidth;
  static constexpr bool kCanBeDense = true;

  // A probability is probabilities[column], times 2^exponents[column] where those exist.
  struct Table {
    const Real* probabilities;
    const Int* exponents;
  };

  // The tables of `kept_chunks` consecutive chunks exist at a time.
  void reserve(Arena& arena, int max_columns, int /* planes */, int chunks, int kept_chunks) {
    kept_chunks_ = kept_chunks;
    probabilities_ = arena.take<Real>(size_t(kept_chunks) * max_columns);
    has_exponents_ = arena.take<bool>(kept_chunks);
    normalizers_ = arena.take<Normalizer>(chunks);
    scores_ = arena.take<Real>(max_columns);
    exponents_ = arena.take<Int>(size_t(kept_chunks) * max_columns);
  }

  // Whether a label is too low on every frame. A sweep would find that out only at its end.
  static bool masks_a_label(const Utterance& utterance) {
    for (int i = 0; i < utterance.label_count; ++i) {
      const char* logit = utterance.logits + utterance.labels[i] * sizeof(R);
      int t = 0;
      for (; t < utterance.frames && *reinterpret_cast<const R*>(logit) < Exp::kLowest; ++t) {
        logit += utterance.logits_stride;
      }
      if (t == utterance.frames) return true;
    }
    return false;
  }

  // Makes the chunk's table. False if a frame has NaN or is out of range.
  bool compute(int chunk) {
    if (!columns_.dense && !normalize_rows(chunk)) return false;
    if (!tabulate(chunk)) return false;
    const int frames = frames_in(chunk);
    if (frames <= 0) return true;
    const Normalizer& normalizer = normalizers_[chunk];
    if (!utterance_->normalize) {
      for (int f = 0; f < frames; ++f) this->offset -= normalizer.peak[f];
    } else if (N::any(normalizer.excess > 0)) {
      this->offset += N::sum(N::where(~spare_lanes(frames), log_one_plus(normalizer.excess)));
    }
    return true;
  }

  // Makes the table of a chunk that `compute` has seen. Lanes past the last frame hold 1.
  bool tabulate(int chunk) {
    const int frames = frames_in(chunk), place = place_of(chunk);
    has_exponents_[place] = false;
    if (frames > 0) {
      const Extremes scores = columns_.dense ? read_all_classes(chunk) : read_target_classes(chunk);
      if (!fill_table(place, normalizers_[chunk], scores)) return false;
    }
    if (frames < W) fill_spare_lanes(place, frames);
    return true;
  }

  XB_INLINE Table table(int chunk) const {
    const int place = place_of(chunk);
    const size_t start = size_t(place) * columns_.count;
    return {probabilities_ + start, has_exponents_[place] ? exponents_ + start : nullptr};
  }

  // Writes the gradient of a chunk from each column's posterior, and clears the posteriors. Those
  // up to `least` are left out.
  void write_gradient(int chunk, Real* posteriors, R least) {
    if (frames_in(chunk) > 0) {
      // A sum overstates a negligible term, which must not give a masked class a gradient. Beside
      // any other class's softmax such a term does no harm.
      const Int* const exponents = table(chunk).exponents;
      for (int u = 0; (exponents || !utterance_->with_softmax) && u < columns_.count; ++u) {
        posteriors[u] = N::where(posteriors[u] > least, posteriors[u]);
        if (exponents) posteriors[u] = N::where(exponents[u] > N::kZero / 2, posteriors[u]);
      }
      if (columns_.dense) write_all_classes(chunk, posteriors);
      else subtract_from_rows(chunk, posteriors, least);
    }
    __builtin_memset(posteriors, 0, columns_.count * sizeof(Real));
  }

 private:
  // A table holds exp(logit) / 2^shift / divisor, and the softmax is that over 1 + excess. The
  // divisor of a confident frame is its best term, which becomes exactly 1 and so is never rounded.
  // That of any other frame is its sum, and it has no excess.
  struct Normalizer {
    Real shift, divisor, excess, peak;
  };

  struct Extremes {  // of each frame's scores
    Real highest, lowest;

    static XB_INLINE Extremes of_none() {
      return {N::all(-RowSoftmax<R>::kInfinity), N::all(RowSoftmax<R>::kInfinity)};
    }
    XB_INLINE void see(Real x) {
      highest = N::max(x, highest);
      lowest = N::min(x, lowest);
    }
  };

  // For x up to 1/15.
  static XB_INLINE Real log_one_plus(Real x) {
    Real series = {};
    XB_UNROLL for (int order = N::kSingle ? 7 : 14; order > 0; --order) {
      series = N::multiply_add(-x, series, N::all(R(1) / order));
    }
    return x * series;
  }

  XB_INLINE bool fill_table(int place, Normalizer& normalizer, Extremes extremes) {
    const int count = columns_.count;
    Real* const table = probabilities_ + size_t(place) * count;
    if (columns_.dense || !utterance_->normalize) {  // else `normalize_rows` has chosen the shift
      if (N::any(N::max(extremes.highest, -extremes.highest) >= Exp::kLargestPeak)) return false;
      normalizer.peak = extremes.highest;
      normalizer.shift = Exp::octaves(extremes.highest);
    }
    const Exp exp(normalizer.shift);
    const Real best = exp(extremes.highest), least = exp.roughly(extremes.lowest);
    const Real* scores = scores_;
    if (N::any(least < kSmallest)) {
      for (int u = 0; u < count; ++u) table[u] = exp.clamped(scores[u]);
      scores = table;
    }
    const Real sum = exp.apply_in_range(scores, table, count);
    if (N::any(sum != sum)) return false;
    if (columns_.dense) {
      divide_all_classes(table, normalizer, sum, best);
    } else {
      if (!utterance_->normalize) normalizer.divisor = best;
      const Real divisor = normalizer.divisor;
      for (int u = 0; u < count; ++u) table[u] /= divisor;
    }
    if (N::any(least < N::max(normalizer.divisor, N::all(1)) * kSmallest)) {
      tabulate_with_exponents(place, normalizer);
    }
    return true;
  }

  XB_INLINE void divide_all_classes(Real* table, Normalizer& normalizer, Real sum, Real best) {
    const int count = classes_;
    const Int confident = best > sum * RowSoftmax<R>::kConfident;
    const Real divisor = N::select(confident, best, sum), inverse = 1 / divisor;
    Real rest = {};
    if (N::any(confident)) {
      for (int u = 0; u < count; ++u) {
        const Int lesser = table[u] < divisor;
        const Real probability = table[u] * inverse;
        rest += N::where(lesser, probability);
        table[u] = N::select(lesser, probability, N::all(1));
      }
    } else {
#pragma GCC unroll 4
      for (ptrdiff_t u = 0; u < count; ++u) table[u] *= inverse;
    }
    normalizer.divisor = divisor;
    normalizer.excess = N::where(confident, rest);
  }

  static constexpr int kLeastExponent = 4 - N::kBias;
  static constexpr R kSmallest = N::kSingle ? 0x1p-123 : 0x1p-1019;

  // The test spares most chunks a slow division.
  XB_INLINE int place_of(int chunk) const {
    return chunk < kept_chunks_ ? chunk : chunk % kept_chunks_;
  }

  XB_INLINE int frames_in(int chunk) const { return smaller(W, frames_ - chunk * W); }

  static XB_INLINE Int spare_lanes(int frames) { return N::indices() >= R(frames); }

  bool normalize_rows(int chunk) {
    Normalizer& normalizer = normalizers_[chunk];
    typename RowSoftmax<R>::Sum sum = {1, 1, 0};
    for (int f = 0, frame = chunk * W; f < W; ++f, ++frame) {
      if (frame < frames_) sum = this->start_row(frame, RowSoftmax<R>::shifted_total);
      if (sum.total != sum.total) return false;
      normalizer.shift[f] = shift_;
      normalizer.divisor[f] = sum.best;
      normalizer.excess[f] = sum.rest;
    }
    normalizer.excess /= normalizer.divisor;
    return true;
  }

  // These two fill `scores_`.
  Extremes read_target_classes(int chunk) {
    const R* rows[W];
    find_rows(chunk, rows);
    Extremes extremes = Extremes::of_none();
    for (int u = 0; u < columns_.count; ++u) {
      scores_[u] = N::across(rows, columns_.classes[u]);
      extremes.see(scores_[u]);
    }
    return extremes;
  }

  Extremes read_all_classes(int chunk) {
    const R* rows[W];
    find_rows(chunk, rows);
    const ptrdiff_t classes = classes_, ahead = W * logits_step_;
    Real* const scores = scores_;
    Extremes extremes = Extremes::of_none();
    if (classes < W) {  // a row does not fill a vector
      for (ptrdiff_t v = 0; v < classes; ++v) extremes.see(scores[v] = N::across(rows, v));
      return extremes;
    }
    for (ptrdiff_t next = 0; next < classes; next += W) {
      const ptrdiff_t v = smaller(next, classes - W);
      Real tile[W];
      XB_UNROLL for (int f = 0; f < W; ++f) {
        tile[f] = N::load(rows[f] + v);
        prefetch<false>(rows[f] + v, ahead);
      }
      N::transpose(tile);
      XB_UNROLL for (int i = 0; i < W; ++i)
        extremes.see(scores[v + i] = tile[i]);
    }
    return extremes;
  }

  void tabulate_with_exponents(int place, const Normalizer& normalizer) {
    const size_t start = size_t(place) * columns_.count;
    const Exp exp(normalizer.shift);
    const Real nothing = N::all(-RowSoftmax<R>::kInfinity);
    Real dropped = nothing;
    for (int u = 0; u < columns_.count; ++u) {
      const Real x = scores_[u];
      const Int too_low = x < Exp::kLowest;
      dropped = N::max(too_low ? x : nothing, dropped);
      const Scaled<N> term = exp.split(N::max(N::all(Exp::kLowest), x));
      const Scaled<N> exact = normalized<N>({term.mantissa / normalizer.divisor, term.exponent});
      const Int exponent = too_low ? N::splat(N::kZero) : exact.exponent;
      const Int held = N::max(exponent, N::splat(kLeastExponent));
      probabilities_[start + u] = shifted<N>(exact.mantissa, held);
      exponents_[start + u] = exponent - held;
    }
    has_exponents_[place] = true;
    const double log_term = N::largest(dropped - normalizer.shift * Exp::kLn2);
    this->dropped = larger(this->dropped, log_term + 31 * Exp::kLn2);  // no divisor is under 2^-31
  }

  void fill_spare_lanes(int place, int frames) {
    const size_t start = size_t(place) * columns_.count;
    const Int spare = spare_lanes(frames);
    for (size_t u = start; u < start + columns_.count; ++u) {
      probabilities_[u] = spare ? N::all(1) : probabilities_[u];
      if (has_exponents_[place]) exponents_[u] &= ~spare;
    }
  }

  // For the best class of a confident frame, softmax and posterior may both be nearly 1. Their
  // difference is taken between their complements: `others`, and the softmax of the other classes.
  XB_INLINE Real gradient_of_best(int chunk, Real others) const {
    const Real excess = normalizers_[chunk].excess;
    return (others - excess / (1 + excess)) * weight_;
  }

  void write_all_classes(int chunk, const Real* posteriors) {
    const Table now = table(chunk);
    const Real* probabilities = now.probabilities;
    if (now.exponents) {
      for (int u = 0; u < classes_; ++u)
        scores_[u] = N::where(now.exponents[u] == 0, probabilities[u]);
      probabilities = scores_;
    }
    const Real weight = N::all(weight_), excess = normalizers_[chunk].excess;
    if (!utterance_->with_softmax) {
      write_rows(chunk, [=](size_t v) { return 0 - posteriors[v] * weight; });
    } else if (!N::any(excess > 0)) {
      write_rows(chunk, [=](size_t v) { return (probabilities[v] - posteriors[v]) * weight; });
    } else {
      Real others = {};
      for (int v = 0; v < classes_; ++v) others += N::where(probabilities[v] < 1, posteriors[v]);
      const Real best = gradient_of_best(chunk, others), inverse = 1 / (1 + excess);
      write_rows(chunk, [=](size_t v) {
        const Real gap = N::multiply_add(probabilities[v], inverse, -posteriors[v]);
        return probabilities[v] < 1 ? gap * weight : best;
      });
    }
  }

  template <class Column>
  XB_INLINE void write_rows(int chunk, Column column) {
    const ptrdiff_t classes = classes_, ahead = -W * gradient_step_;
    R* rows[W];
    find_rows(chunk, rows);
    if (classes < W) {
      for (ptrdiff_t v = 0; v < classes; ++v) {
        R values[W];
        N::store(values, column(v));
        XB_UNROLL for (int f = W - 1; f >= 0; --f)
          rows[f][v] = values[f];
      }
      return;
    }
    for (ptrdiff_t next = 0; next < classes; next += W) {
      const ptrdiff_t v = smaller(next, classes - W);
      Real tile[W];
      XB_UNROLL for (int i = 0; i < W; ++i)
        tile[i] = column(v + i);
      N::transpose(tile);
      XB_UNROLL for (int f = W - 1; f >= 0; --f) {
        N::store(rows[f] + v, tile[f]);
        prefetch<true>(rows[f] + v, ahead);
      }
    }
  }

  void subtract_from_rows(int chunk, const Real* posteriors, R least) {
    R* rows[W];
    find_rows(chunk, rows);
    const Int real = ~spare_lanes(frames_in(chunk));
    const Real weight = N::all(weight_), one = N::all(utterance_->with_softmax ? 1 : -1);
    const Real* const probabilities = table(chunk).probabilities;
    const Columns columns = columns_;
    Real others = {};
    Int best = N::splat(-1);
    for (int u = 0; u < columns.count; ++u) {
      const Int counts = real & (posteriors[u] > least);
      if (!N::any(counts)) continue;
      const ptrdiff_t v = columns.classes[u];
      const Int is_best = counts & (probabilities[u] == one);
      const Real posterior = N::where(counts & ~is_best, posteriors[u]);
      best = is_best < 0 ? N::splat(v) : best;
      others += posterior;
      R amounts[W];
      N::store(amounts, posterior * weight);
      XB_UNROLL for (int f = 0; f < W; ++f)
        rows[f][v] -= amounts[f];
    }
    if (!N::any(best >= 0)) return;
    const Real values = gradient_of_best(chunk, others);
    for (int f = 0; f < W; ++f) {
      if (best[f] >= 0) rows[f][best[f]] = values[f];
    }
  }

  int kept_chunks_;
  Real *probabilities_, *scores_;
  Int* exponents_;
  bool* has_exponents_;
  Normalizer* normalizers_;
};
