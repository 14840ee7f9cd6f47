// Copies frames of logits into a tile, less each frame's largest, and finds their offsets.

template <class R>
struct PrefixTiles {
  using N = Lanes<R>;
  using Real = typename N::Real;
  using Softmax = RowSoftmax<R>;
  static constexpr int W = N::kWidth;

  static bool fill(const TileInput& input) {
    const int count = input.end - input.first, classes = input.classes;
    const R* rows[W];
    R peaks[W];
    for (int i = 0; i < count; ++i) {
      rows[i] = reinterpret_cast<const R*>(input.logits + i * input.logits_stride);
      if (input.normalize) {
        const auto sum =
            Softmax::relative_total({rows[i], nullptr, input.logits_stride, 0}, classes, peaks[i]);
        input.offsets[i] = -std::log1p(double(sum.best) - 1 + sum.rest);
      } else {
        input.offsets[i] = peaks[i] = Softmax::peak(rows[i], classes);
      }
    }

    // Any frame that has no softmax gives a NaN here. It is stored as 0.
    R* const tile = reinterpret_cast<R*>(input.tile);
    typename N::Int undefined = {};
    const int whole = count == W ? classes / W * W : 0;
    for (ptrdiff_t v = 0; v < whole; v += W) {
      Real block[W];
      XB_UNROLL for (int i = 0; i < W; ++i) {
        const Real gap = N::load(rows[i] + v) - peaks[i];
        undefined |= gap != gap;
        block[i] = N::min(gap, Real{});
      }
      N::transpose(block);
      XB_UNROLL for (int i = 0; i < W; ++i) N::store(tile + (v + i) * W, block[i]);
    }
    bool valid = !N::any(undefined);
    for (ptrdiff_t v = whole; v < classes; ++v) {
      if (input.first == 0) N::store(tile + v * W, Real{});
      for (int i = 0; i < count; ++i) {
        const R gap = rows[i][v] - peaks[i];
        valid &= gap == gap;
        tile[v * W + input.first + i] = smaller(gap, R(0));
      }
    }
    return valid;
  }
};
