// log(sum over t of entering(t) * y(t, c)), with a candidate c in each lane.
//
// A term is mantissa(t) * exp(level(t) + the tile's entry). Each lane sums relative to its own
// largest term, so nothing underflows. No entry is above 0, which makes level(t) a bound for every
// class. The sum spreads from the highest level outwards, and stops where that bound shows that all
// the frames beyond could not change its last bit.

template <class R>
struct PrefixSums {
  using N = Lanes<R>;
  using Real = typename N::Real;
  using Wide = Lanes<double>;
  static constexpr int W = N::kWidth;
  static constexpr R kInfinity = __builtin_inf(), kLowest = N::kSingle ? -FLT_MAX : -DBL_MAX;
  static constexpr double kLn2 = Exponential<double>::kLn2;
  typedef R Narrow __attribute__((vector_size(Wide::kWidth * sizeof(R))));

  struct Weights {
    int tiles;
    double* wide_levels;
    R *mantissas, *levels;  // levels are relative to `top`
    R* bounds;              // the highest level in a tile, or further from the peak than it
    double top = -HUGE_VAL;
    int peak = 0;  // the tile that has the top

    Weights(int frames, Arena& arena)
        : tiles(divide_up(frames, W)),
          wide_levels(arena.take<double>(size_t(tiles) * W)),
          mantissas(arena.take<R>(size_t(tiles) * W)),
          levels(arena.take<R>(size_t(tiles) * W)),
          bounds(arena.take<R>(tiles)) {}
  };

  static size_t workspace_bytes(int frames) {
    Arena arena = {nullptr};
    Weights(frames, arena);
    return arena.used;
  }

  static void run(const TiledFrames& frames, const Sums& sums, char* workspace) {
    Arena arena = {workspace};
    Weights weights(frames.count, arena);
    weigh(frames, sums.entering, weights);
    // Terms this far below the largest add up to less than half of the sum's last bit.
    const R margin = R(kLn2 * (N::kMantissaBits + 3 + std::ilogb(frames.count + 1.0)));
    R* const scores = reinterpret_cast<R*>(sums.scores);
    if (weights.top == -HUGE_VAL) {
      for (int k = 0; k < sums.count; ++k) scores[k] = R(sums.floor);
      return;
    }
    for (int k = 0; k < sums.count; k += W) {
      if (sums.count < frames.classes && k % kPrefetched == 0)
        prefetch_entries(frames, weights, sums, k, margin);
      ptrdiff_t columns[W];
      XB_UNROLL for (int lane = 0; lane < W; ++lane)
        columns[lane] = ptrdiff_t(sums.candidates[smaller(k + lane, sums.count - 1)]) * W;
      Real score = log_sum(frames, weights, columns, margin) + R(weights.top - sums.baseline);
      score = N::min(N::max(score, N::all(R(sums.floor))), N::all(R(sums.ceiling)));
      if (k + W <= sums.count) N::store(scores + k, score);
      else __builtin_memcpy(scores + k, &score, (sums.count - k) * sizeof(R));
    }
  }

 private:
  static constexpr int kPrefetched = 32;

  // Each candidate's entries are in another cache line in each tile. Those that a sum usually needs
  // are fetched side by side, and not one after the other.
  static void prefetch_entries(const TiledFrames& frames, const Weights& weights, const Sums& sums,
                               int first, R margin) {
    const int end = smaller(first + kPrefetched, sums.count);
    outwards(weights, [&](int index) {
      if (weights.bounds[index] < -2 * margin) return false;
      for (int k = first; k < end; ++k)
        prefetch<false>(frames.tiles[index], sums.candidates[k] * sizeof(Real));
      return true;
    });
  }

  // Visits the tiles on each side of the peak, until `visit` returns false on that side.
  template <class Visit>
  static XB_INLINE void outwards(const Weights& weights, Visit visit) {
    for (const int direction : {1, -1}) {
      int index = weights.peak - (direction < 0);
      while (index >= 0 && index < weights.tiles && visit(index)) index += direction;
    }
  }

  template <int kFirst>
  struct EveryOther {
    static constexpr int of(int i) { return 2 * i + kFirst; }
  };

  static XB_INLINE void store_narrow(R* to, Wide::Real x) {
    const Narrow narrow = __builtin_convertvector(x, Narrow);
    __builtin_memcpy(to, &narrow, sizeof narrow);
  }

  static void weigh(const TiledFrames& frames, const Probability* entering, Weights& weights) {
    const int tiles = weights.tiles, padded = tiles * W;
    double* const wide_levels = weights.wide_levels;
    R *const mantissas = weights.mantissas, *const levels = weights.levels;
    Wide::Real tops = Wide::all(-HUGE_VAL);
    for (int t = 0; t < padded; t += Wide::kWidth) {
      const double* const pairs = reinterpret_cast<const double*>(entering + t);
      const Wide::Real low = Wide::load(pairs), high = Wide::load(pairs + Wide::kWidth);
      const Wide::Real level = Wide::multiply_add(Wide::shuffle<EveryOther<1>>(low, high),
                                                  Wide::all(kLn2), Wide::load(frames.offsets + t));
      Wide::store(wide_levels + t, level);
      store_narrow(mantissas + t, Wide::shuffle<EveryOther<0>>(low, high));
      tops = Wide::max(level, tops);
    }
    const double top = weights.top = Wide::largest(tops);
    if (top == -HUGE_VAL) return;
    for (int t = 0; t < padded; t += Wide::kWidth)
      store_narrow(levels + t, Wide::load(wide_levels + t) - top);

    R* const bounds = weights.bounds;
    R highest = -kInfinity;
    int peak = 0;
    for (; peak < tiles - 1; ++peak) {
      highest = bounds[peak] = larger(highest, N::largest(N::load(levels + peak * W)));
      if (highest == 0) break;
    }
    highest = -kInfinity;
    for (int tile = tiles - 1; tile >= peak; --tile)
      highest = bounds[tile] = larger(highest, N::largest(N::load(levels + tile * W)));
    weights.peak = peak;
  }

  static XB_INLINE Real log_sum(const TiledFrames& frames, const Weights& weights,
                                const ptrdiff_t (&columns)[W], R margin) {
    const Exponential<R> exp(Real{});
    Real largest = N::all(kLowest), sum = {};
    outwards(weights, [&](int index) {
      if (!N::any(weights.bounds[index] >= largest - margin)) return false;
      const R* const tile = reinterpret_cast<const R*>(frames.tiles[index]);
      const Real levels = N::load(weights.levels + index * W);
      Real terms[W];
      XB_UNROLL for (int lane = 0; lane < W; ++lane)
        terms[lane] = N::load(tile + columns[lane]) + levels;
      N::transpose(terms);
      Real best = terms[0];
      XB_UNROLL for (int i = 1; i < W; ++i) best = N::max(best, terms[i]);
      if (!N::any(best >= largest - margin)) return true;

      best = N::max(best, largest);
      XB_UNROLL for (Real& term : terms) term -= best;
      exp.apply(terms);
      Real part = {};
      XB_UNROLL for (int i = 0; i < W; ++i)
        part = N::multiply_add(terms[i], N::all(weights.mantissas[index * W + i]), part);
      sum = N::multiply_add(sum, exp(largest - best), part);
      largest = best;
      return true;
    });
    return sum > 0 ? largest + logarithm(sum) : N::all(-kInfinity);
  }

  // log(m * 2^e) = (e + 1/2) log(2) + 2 atanh((m - sqrt(2)) / (m + sqrt(2))), by its series.
  static XB_INLINE Real logarithm(Real x) {
    constexpr R kRoot2 = 1.4142135623730951;
    const Scaled<N> parts = normalized<N>({x, N::splat(0)});
    const Real ratio = (parts.mantissa - kRoot2) / (parts.mantissa + kRoot2);
    Real series = {};
    XB_UNROLL for (int power = N::kSingle ? 9 : 21; power > 0; power -= 2)
      series = N::multiply_add(series, ratio * ratio, N::all(R(2.0 / power)));
    const Real octaves = __builtin_convertvector(parts.exponent, Real) + R(0.5);
    return N::multiply_add(series, ratio, octaves * R(kLn2));
  }
};

template <class R>
constexpr PrefixKernel kPrefixKernel = {
    Lanes<R>::kWidth,        Lanes<double>::kWidth,          PrefixTiles<R>::fill,
    PrefixRecursion<R>::run, PrefixSums<R>::workspace_bytes, PrefixSums<R>::run};
