// The vector work of the beam search on one frame. frame_kernel.h says what each function does.

template <class R>
struct FrameWork {
  using N = Lanes<R>;
  using Real = typename N::Real;
  using Int = typename N::Int;
  static constexpr int W = N::kWidth;
  static constexpr R kInfinity = __builtin_inf();

  static FrameSoftmax softmax(const void* logits, int classes, void* terms) {
    const typename RowSoftmax<R>::Row row = {static_cast<const R*>(logits), static_cast<R*>(terms),
                                             classes * ptrdiff_t(sizeof(R)), 0};
    const R top = peak(row.logits, classes);
    return {top, RowSoftmax<R>::template total<true, true>(row, classes, top).total};
  }

  static int find(const void* numbers, int count, double least, int32_t* indices) {
    const R* const values = static_cast<const R*>(numbers);
    const Real bound = N::all(R(least));
    int found = 0;
    for (int start = 0; start < count; start += 64) {
      const R* const block = values + start;
      const int size = smaller(count - start, 64);
      if (size == 64) {  // most blocks of a large vocabulary have none
        Real top = N::load(block);
        XB_UNROLL for (int i = W; i < 64; i += W) top = N::max(N::load(block + i), top);
        if (!N::any(top >= bound)) continue;
      }
      uint64_t hits = 0;
      for (int i = 0; i < size; i += W) hits |= lane_bits(N::load(block + i) >= bound) << i;
      hits &= ~uint64_t(0) >> (64 - size);
      for (; hits; hits &= hits - 1) indices[found++] = start + __builtin_ctzll(hits);
    }
    return found;
  }

  // Quickselect, and then counting. Neither branches on a value, which could not be predicted.
  static double kth_largest(void* numbers, void* scratch, int count, int rank) {
    R *values = static_cast<R*>(numbers), *spare = static_cast<R*>(scratch);
    while (count > 8 * W) {
      const R a = values[count / 7], b = values[count / 2], c = values[count - 1 - count / 5];
      const R pivot = larger(smaller(a, b), smaller(larger(a, b), c));
      int above = 0, below = 0;
      for (int i = 0; i < count; ++i) {
        const R value = values[i];
        values[above] = spare[below] = value;
        above += value > pivot;
        below += value < pivot;
      }
      if (rank <= above) {
        count = above;
      } else if (rank > count - below) {
        rank -= count - below;
        count = below;
        R* const lower = spare;
        spare = values;
        values = lower;
      } else {
        return pivot;
      }
    }
    // The answer is the largest value that `rank` or more values reach.
    N::store(values + count, N::all(-kInfinity));
    Real answer = N::all(-kInfinity);
    for (int i = 0; i < count; i += W) {
      const Real own = N::load(values + i);
      Int reached = {};
#pragma GCC unroll 4
      for (int j = 0; j < count; ++j) reached -= N::all(values[j]) >= own;
      answer = N::max(answer, reached >= rank ? own : answer);
    }
    return N::largest(answer);
  }

 private:
  // Four maxima in turn hide each other's latency.
  static XB_INLINE R peak(const R* row, int classes) {
    if (classes < 4 * W) return RowSoftmax<R>::peak(row, classes);
    Real tops[4];
    XB_UNROLL for (int i = 0; i < 4; ++i) tops[i] = N::load(row + classes - (i + 1) * W);
    for (int v = 0; v + 4 * W < classes; v += 4 * W) {
      XB_UNROLL for (int i = 0; i < 4; ++i) tops[i] = N::max(N::load(row + v + i * W), tops[i]);
    }
    return N::largest(N::max(N::max(tops[0], tops[1]), N::max(tops[2], tops[3])));
  }

  static XB_INLINE uint64_t lane_bits(Int mask) {
#ifdef XB_X86_MOVEMASK
    if constexpr (N::kSingle) return XB_X86(movemask_ps)(N::from_bits(mask));
    else return XB_X86(movemask_pd)(N::from_bits(mask));
#else
    uint64_t bits = 0;
    XB_UNROLL for (int i = 0; i < W; ++i) bits |= mask[i] & (1 << i);
    return bits;
#endif
  }
};

template <class R>
constexpr FrameKernel kFrameKernel = {FrameWork<R>::softmax, FrameWork<R>::find,
                                      FrameWork<R>::kth_largest};
