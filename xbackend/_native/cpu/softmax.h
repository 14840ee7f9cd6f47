// The softmax of one frame, with vectors along its classes.

// With its instructions scheduled before registers are assigned, GCC's sum is about 5% faster.
#ifndef __clang__
#pragma GCC push_options
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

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

  struct Row {
    const R* logits;
    R* terms;  // receives the terms of the sum, unless null
    // Bytes to the rows that come next. The hardware cannot foresee them, when time runs backwards.
    ptrdiff_t logits_ahead, terms_ahead;
  };

  // A frame is confident if one term is more than this share of its sum. The sum then rounds away
  // the digits of the other terms, which are all that its loss and gradient consist of.
  static constexpr R kConfident = 15.0 / 16;

  struct Sum {
    R total;
    R best, rest;  // a confident frame's largest term and the sum of its others; else `total` and 0
  };

  // The sum of exp(logits) / 2^shift, or with kSubtract that of exp(logits - shift).
  template <bool kKeep, bool kSubtract = false>
  static Sum total(Row row, int classes, R shift) {
    const Exponential<R> exp(N::all(kSubtract ? 0 : shift));
    const auto relative = [&](Real x) { return kSubtract ? x - shift : x; };
    const auto term = [&](int v) {
      const Real x = exp(relative(N::load(row.logits + v)));
      if (kKeep) N::store(row.terms + v, x);
      return x;
    };
    // Each lane holds its largest term back from the sum.
    Real largest = {};
    const auto lesser = [&](Real x) {
      const Real other = N::min(largest, x);
      largest = N::max(x, largest);
      return other;
    };
    // Summing in blocks keeps the rounding error of a huge vocabulary small.
    constexpr int kBlock = 128 * W;
    const ptrdiff_t whole = classes / W * W;
    double sum = 0;
    Real block = {};
    ptrdiff_t v = 0;
    do {
      if (v) sum += N::sum(block);
      block = Real{};
      const ptrdiff_t end = smaller(v + kBlock, whole);
      for (; v + 4 * W <= end; v += 4 * W) {
        Real x[4];
        XB_UNROLL for (int byte = 0; byte < int(sizeof x); byte += 64) {
          prefetch<false>(row.logits + v, row.logits_ahead + byte);
          if (kKeep) prefetch<true>(row.terms + v, row.terms_ahead + byte);
        }
        XB_UNROLL for (int i = 0; i < 4; ++i)
          x[i] = relative(N::load(row.logits + v + i * W));
        exp.apply(x);
        XB_UNROLL for (int i = 0; i < 4; ++i) {
          if (kKeep) N::store(row.terms + v + i * W, x[i]);
          x[i] = lesser(x[i]);
        }
        block += (x[0] + x[1]) + (x[2] + x[3]);
      }
      for (; v < end; v += W) block += lesser(term(v));
      if (v == whole && v < classes) {
        if (classes > W) {
          const Real last = term(classes - W);
          block += lesser(N::where(N::indices() >= R(W - (classes - v)), last));
        } else {
          const Real last = exp(relative(load_tail(row.logits, classes)));
          for (int i = 0; kKeep && i < classes; ++i) row.terms[i] = last[i];
          block += lesser(last);
        }
      }
    } while (v < whole);
    const R total = R(sum + N::sum(block + largest));
    const typename N::Int is_best = largest > total * kConfident;
    if (!N::any(is_best)) return {total, total, 0};
    return {total, N::largest(largest), R(sum + N::sum(block + N::where(~is_best, largest)))};
  }

  // Like `total`, and it picks the shift. The last frame's is tried first, which nearly always
  // saves the pass that finds the peak. The total is NaN for a frame that is out of range.
  static Sum shifted_total(Row row, int classes, R& shift) {
    const auto run = row.terms ? total<true> : total<false>;
    const Sum sum = run(row, classes, shift);
    if (sum.total > R(0x1p-30) && sum.total < R(0x1p60)) return sum;
    const R top = peak(row.logits, classes);
    if (!(__builtin_fabs(top) < Exponential<R>::kLargestPeak)) return {R(__builtin_nan(""))};
    shift = Exponential<R>::octaves(N::all(top))[0];
    return run(row, classes, shift);
  }

  // The sum of exp(logits - top) for logits of any size, whose largest it stores in `top`. NaN,
  // +inf and a frame that is all -inf each make the total NaN.
  static Sum relative_total(Row row, int classes, R& top) {
    top = peak(row.logits, classes);
    return row.terms ? total<true, true>(row, classes, top) : total<false, true>(row, classes, top);
  }

  static void scale(R* row, int classes, R factor) {
    if (classes < W) {
      for (int v = 0; v < classes; ++v) row[v] *= factor;
      return;
    }
    const Real last = N::load(row + classes - W) * factor;
#pragma GCC unroll 4
    for (ptrdiff_t v = 0; v < classes - W; v += W) N::store(row + v, N::load(row + v) * factor);
    N::store(row + classes - W, last);
  }
};

#ifndef __clang__
#pragma GCC pop_options
#endif
