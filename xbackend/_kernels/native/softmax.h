// The softmax of one frame, with vectors along its classes.

template <class R>
struct RowSoftmax {
  using N = Lanes<R>;
  using Real = typename N::Real;
  static constexpr int W = N::kWidth;
  static constexpr R kInfinity = __builtin_inf();

  // The last `count` < W numbers of a row, then -inf.
  static XB_INLINE Real load_tail(const R* from, int count) {
    Real x = N::all(-kInfinity);
    for (int i = 0; i < count; ++i) x[i] = from[i];
    return x;
  }

  static R peak(const R* row, int classes) {
    const int whole = classes / W * W;
    Real peak = load_tail(row + whole, classes - whole);
    for (int v = 0; v < whole; v += W) peak = N::max(N::load(row + v), peak);
    return N::largest(peak);
  }

  // The sum of exp(row) / 2^shift. With kKeep, `terms` receives its terms.
  template <bool kKeep>
  static R total(const R* row, int classes, R shift, R* terms) {
    const Exponential<R> exp(N::all(shift));
    const auto term = [&](int v) {
      const Real x = exp(N::load(row + v));
      if (kKeep) N::store(terms + v, x);
      return x;
    };
    // Summing in blocks keeps the rounding error of a huge vocabulary small.
    constexpr int kBlock = 128 * W;
    const int whole = classes / W * W;
    double sum = 0;
    int v = 0;
    do {
      const int end = v + smaller(kBlock, whole - v);
      Real block = {};
      for (; v + 4 * W <= end; v += 4 * W) {
        block += (term(v) + term(v + W)) + (term(v + 2 * W) + term(v + 3 * W));
      }
      for (; v < end; v += W) block += term(v);
      if (v == whole && v < classes) {
        if (classes > W) {
          const Real last = term(classes - W);
          block += N::load(kRamp) >= R(W - (classes - v)) ? last : Real{};
        } else {
          const Real last = exp(load_tail(row, classes));
          for (int i = 0; kKeep && i < classes; ++i) terms[i] = last[i];
          block += last;
        }
      }
      sum += N::sum(block);
    } while (v < whole);
    return R(sum);
  }

  // Like `total`, and it picks the shift. The last frame's is tried first, which nearly always
  // saves the pass that finds the peak. Returns NaN for a frame that is out of range.
  template <bool kKeep>
  static R shifted_total(const R* row, int classes, R& shift, R* terms) {
    const R sum = total<kKeep>(row, classes, shift, terms);
    if (sum > R(0x1p-30) && sum < R(0x1p60)) return sum;
    const R top = peak(row, classes);
    if (!(__builtin_fabs(top) < Exponential<R>::kLargestPeak)) return __builtin_nan("");
    shift = Exponential<R>::octaves(N::all(top))[0];
    return total<kKeep>(row, classes, shift, terms);
  }

  static void scale(R* row, int classes, R factor) {
    if (classes < W) {
      for (int v = 0; v < classes; ++v) row[v] *= factor;
      return;
    }
    const Real last = N::load(row + classes - W) * factor;
    for (int v = 0; v < classes - W; v += W) N::store(row + v, N::load(row + v) * factor);
    N::store(row + classes - W, last);
  }

 private:
  static constexpr R kRamp[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
};
