// The forward recursion of kernel.h, with a prefix in each lane. It is in double precision for any
// logits, so its rounding does not add up over a long recording.

// A vector of `Probability`. Sums and products are not normal.
struct Probabilities {
  using N = Lanes<double>;
  using Real = N::Real;
  using Exp = Exponential<double>;
  static constexpr int W = N::kWidth;

  Real mantissa, exponent;

  static XB_INLINE Probabilities all(Probability x) {
    return {N::all(x.mantissa), N::all(x.exponent)};
  }

  XB_INLINE Probabilities operator*(Probabilities other) const {
    return {mantissa * other.mantissa, exponent + other.exponent};
  }

  XB_INLINE Probabilities operator+(Probabilities other) const {
    const Real top = N::max(exponent, other.exponent);
    return {N::multiply_add(mantissa, power_of_two(exponent - top),
                            other.mantissa * power_of_two(other.exponent - top)),
            top};
  }

  XB_INLINE Probabilities normal() const {
    const N::Int bits = N::bits(mantissa), field = (N::Int)((N::Unsigned)bits >> N::kMantissaBits);
    const Real octaves = N::from_bits(field | N::bits(N::all(0x1p52))) - (0x1p52 + N::kBias);
    const N::Int fraction = bits & ((1LL << N::kMantissaBits) - 1);
    return {N::from_bits(fraction | N::bits(N::all(1))), exponent + octaves};
  }

  static XB_INLINE void from_logs(Real (&logs)[W], Probabilities* result) {
    XB_UNROLL for (int i = 0; i < W; ++i) {
      const Real octaves = result[i].exponent = Exp::octaves(logs[i]);
      const Real rest = N::multiply_add(octaves, N::all(-Exp::kLn2Low),
                                        N::multiply_add(octaves, N::all(-Exp::kLn2High), logs[i]));
      // The rest of a huge mask is only rounding error, and that of -inf is NaN.
      logs[i] = N::min(N::max(rest, N::all(-0.5)), N::all(0.5));
    }
    Exp(Real{}).apply(logs);
    XB_UNROLL for (int i = 0; i < W; ++i) result[i].mantissa = logs[i];
  }

  // These two move W neighbouring frames between each lane's own array and vectors.
  template <class Array>
  static XB_INLINE void load(Array array_of, Probabilities* frames) {
    XB_UNROLL for (int half = 0; half < W; half += W / 2) {
      Real rows[W];
      XB_UNROLL for (int lane = 0; lane < W; ++lane)
        rows[lane] = N::load(reinterpret_cast<const double*>(array_of(lane) + half));
      N::transpose(rows);
      XB_UNROLL for (int i = 0; i < W / 2; ++i) frames[half + i] = {rows[2 * i], rows[2 * i + 1]};
    }
  }

  template <class Array>
  static XB_INLINE void store(Array array_of, const Probabilities* frames) {
    XB_UNROLL for (int half = 0; half < W; half += W / 2) {
      Real rows[W];
      XB_UNROLL for (int i = 0; i < W / 2; ++i) {
        const Probabilities x = frames[half + i].normal();
        rows[2 * i] = x.mantissa;
        rows[2 * i + 1] = x.exponent;
      }
      N::transpose(rows);
      XB_UNROLL for (int lane = 0; lane < W; ++lane)
        N::store(reinterpret_cast<double*>(array_of(lane) + half), rows[lane]);
    }
  }

 private:
  // For a whole number up to 0. It is 0 below a double's range, and for the NaN of 0 + 0.
  static XB_INLINE Real power_of_two(Real x) {
    const Real rounded = N::max(x, N::all(-N::kBias)) + (Exp::kRounder + N::kBias);
    return N::from_bits(N::to_exponent_field(N::bits(rounded)));
  }
};

template <class R>
struct PrefixRecursion {
  using N = Lanes<double>;
  using Real = N::Real;
  using P = Probabilities;
  static constexpr int W = N::kWidth, kTileFrames = Lanes<R>::kWidth, kBlock = kFramePadding;
  typedef R Narrow __attribute__((vector_size(W * sizeof(R))));

  // Takes up to W recursions. The spare lanes repeat the last one.
  static void run(const TiledFrames& frames, int first, int end, const Recursion* given, int count,
                  bool with_sums) {
    Recursion lanes[W];
    ptrdiff_t columns[W];
    for (int lane = 0; lane < W; ++lane) {
      const Recursion& each = lanes[lane] = given[smaller(lane, count - 1)];
      columns[lane] = ptrdiff_t(each.frontier->label) * kTileFrames;
      each.any[0] = each.frontier->any;
      each.in_blank[0] = each.frontier->in_blank;
    }
    const auto read = [&](Probability Frontier::*field) {
      P x;
      for (int lane = 0; lane < W; ++lane) {
        x.mantissa[lane] = (lanes[lane].frontier->*field).mantissa;
        x.exponent[lane] = (lanes[lane].frontier->*field).exponent;
      }
      return x;
    };
    P in_label = read(&Frontier::in_label), in_blank = read(&Frontier::in_blank);
    P any = read(&Frontier::any), started = read(&Frontier::started);

    // Each stage takes a whole block, so that the chain from frame to frame is all that must wait.
    const int origin = first / kBlock * kBlock;
    for (int start = origin; start < end; start += kBlock) {
      const int size = smaller(kBlock, end - start);
      P emissions[kBlock], entering[kBlock], anys[kBlock], in_blanks[kBlock];
      for (int i = 0; i < size; i += W) {
        emit(frames, start + i, columns, emissions + i);
        const int before = start - origin + i;
        P::load([&](int lane) { return lanes[lane].entering + before; }, entering + i);
      }
      prefetch_block(frames, start + 2 * kBlock, columns);
      int i = 0;
      const auto record = [&] {
        anys[i] = any;
        in_blanks[i] = in_blank;
      };
      for (; start + i < first; ++i) record();
      for (; i < size; ++i) {
        if (with_sums) started = started + entering[i] * emissions[i];
        in_label = (in_label + entering[i]) * emissions[i];
        in_blank = any * P::all(frames.blanks[start + i]);
        any = in_label + in_blank;
        record();
      }
      for (; i % W; ++i) record();
      for (i = 0; i < size; i += W) {
        const int after = start - origin + i + 1;
        P::store([&](int lane) { return lanes[lane].any + after; }, anys + i);
        P::store([&](int lane) { return lanes[lane].in_blank + after; }, in_blanks + i);
      }
      // A mantissa drifts by at most a few bits a frame, so once a block is enough.
      any = any.normal();
      in_label = in_label.normal();
      started = started.normal();
    }

    for (int lane = 0; lane < count; ++lane) {
      Frontier& frontier = *lanes[lane].frontier;
      frontier.in_label = {in_label.mantissa[lane], in_label.exponent[lane]};
      frontier.started = {started.mantissa[lane], started.exponent[lane]};
      frontier.in_blank = lanes[lane].in_blank[end - origin];
      frontier.any = lanes[lane].any[end - origin];
    }
  }

 private:
  // Tiles lie far apart, so the hardware cannot foresee a class's next entries.
  static XB_INLINE void prefetch_block(const TiledFrames& frames, int start,
                                       const ptrdiff_t (&columns)[W]) {
    for (int t = start; t < smaller(start + kBlock, frames.count); t += kTileFrames) {
      XB_UNROLL for (const ptrdiff_t column : columns)
        prefetch<false>(frames.tiles[t / kTileFrames], column * sizeof(R));
    }
  }

  // Each lane's y(t, label) in the W frames from `t` on.
  static XB_INLINE void emit(const TiledFrames& frames, unsigned t, const ptrdiff_t (&columns)[W],
                             P* emissions) {
    const R* const tile = reinterpret_cast<const R*>(frames.tiles[t / kTileFrames]);
    Real logs[W];
    XB_UNROLL for (int lane = 0; lane < W; ++lane) {
      Narrow entries;
      __builtin_memcpy(&entries, tile + columns[lane] + t % kTileFrames, sizeof entries);
      logs[lane] = __builtin_convertvector(entries, Real) + N::load(frames.offsets + t);
    }
    N::transpose(logs);
    P::from_logs(logs, emissions);
  }
};
