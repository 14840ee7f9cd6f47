// exp(x) / 2^shift on vectors. A softmax scaled by a whole power of two, rather than by
// exp(max), never forms x - max, whose rounding would cost digits for a very negative x.

template <class R>
struct Exponential {
  using N = Lanes<R>;
  using Real = typename N::Real;
  using Int = typename N::Int;

  static constexpr R kLog2E = 1.4426950408889634, kLn2 = 0.6931471805599453;
  // Down to kLowest, a whole number of octaves times kLn2High is exact.
  static constexpr R kLowest = N::kSingle ? -22000 : -700000;
  static constexpr R kLargestPeak = N::kSingle ? 16000 : 500000;
  static constexpr R kLn2High = N::kSingle ? 0x1.63p-1 : 0x1.62e42ffp-1;
  static constexpr R kLn2Low = N::kSingle ? -2.1219444005469057e-4 : -4.2009150726810846e-11;
  // Adding this rounds to a whole number, and leaves that number in the low bits.
  static constexpr R kRounder = N::kSingle ? 0x1.8p23 : 0x1.8p52;

  explicit XB_INLINE Exponential(Real shift)
      : rounder(kRounder + N::kBias - shift),
        floor((shift - N::kBias) * kLn2),
        ceiling((shift + N::kBias) * kLn2) {}

  static XB_INLINE Real octaves(Real x) { return (x * kLog2E + kRounder) - kRounder; }

  // In place. Exactly 0 far below the shift, huge far above it, and NaN for NaN.
  //
  // Each step is taken for all the vectors in turn: one vector's steps wait for each other, and a
  // processor does not look far enough ahead to overlap them itself.
  template <int kCount>
  XB_INLINE void apply(Real (&x)[kCount]) const {
    XB_UNROLL for (Real& each : x)
      each = clamped(each);
    apply_in_range(x);
  }

  XB_INLINE Real clamped(Real x) const { return N::min(ceiling, N::max(floor, x)); }

  // For x that `clamped` leaves as it is.
  template <int kCount>
  XB_INLINE void apply_in_range(Real (&x)[kCount]) const {
    Real rounded[kCount];
    reduce(x, rounded);
    XB_UNROLL for (int i = 0; i < kCount; ++i) {
      x[i] *= N::from_bits(N::to_exponent_field(N::bits(rounded[i])));
    }
  }

  // The same for an array, whose results it also sums.
  XB_INLINE Real apply_in_range(const Real* from, Real* to, ptrdiff_t count) const {
    Real sum = {};
    ptrdiff_t i = 0;
    for (; i + 4 <= count; i += 4) {
      Real x[] = {from[i], from[i + 1], from[i + 2], from[i + 3]};
      apply_in_range(x);
      XB_UNROLL for (int j = 0; j < 4; ++j)
        to[i + j] = x[j];
      sum += (x[0] + x[1]) + (x[2] + x[3]);
    }
    for (; i < count; ++i) sum += to[i] = (*this)(from[i]);
    return sum;
  }

  XB_INLINE Real operator()(Real x) const {
    Real one[] = {x};
    apply(one);
    return one[0];
  }

  // The nearest power of two, which is ready long before the exponential would be.
  XB_INLINE Real roughly(Real x) const {
    const Real rounded = N::multiply_add(clamped(x), N::all(kLog2E), rounder);
    return N::from_bits(N::to_exponent_field(N::bits(rounded)));
  }

  // For x from kLowest up. The mantissa is near 1, but not normal.
  XB_INLINE Scaled<N> split(Real x) const {
    Real one[] = {x}, rounded[1];
    reduce(one, rounded);
    return {one[0], N::bits(rounded[0]) - N::bits(N::all(kRounder + N::kBias))};
  }

 private:
  // The polynomials for |rest| <= ln(2) / 2. The first has the least relative error, 1e-7.
  static constexpr double kMinimax[] = {0.00829022937, 0.0418983884, 0.166676402,
                                        0.499991447,   0.999999702,  1};
  static constexpr double kTaylor[] = {
      1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880, 1. / 40320,
      1. / 5040,       1. / 720,       1. / 120,      1. / 24,      1. / 6,      1. / 2, 1, 1};
  static constexpr const double* kCoefficients = N::kSingle ? kMinimax : kTaylor;
  static constexpr int kDegree = N::kSingle ? 5 : 13;

  // Replaces x by exp(x) / 2^octaves. The low bits of `rounded` are octaves - shift + kBias.
  template <int kCount>
  XB_INLINE void reduce(Real (&x)[kCount], Real (&rounded)[kCount]) const {
    Real rest[kCount];
    XB_UNROLL for (int i = 0; i < kCount; ++i) {
      rounded[i] = N::multiply_add(x[i], N::all(kLog2E), rounder);
    }
    XB_UNROLL for (int i = 0; i < kCount; ++i) {
      const Real octaves = rounded[i] - rounder;
      rest[i] = N::multiply_add(octaves, N::all(-kLn2High), x[i]);
      rest[i] = N::multiply_add(octaves, N::all(-kLn2Low), rest[i]);
      x[i] = N::all(R(kCoefficients[0]));
    }
    XB_UNROLL for (int term = 1; term <= kDegree; ++term) {
      XB_UNROLL for (int i = 0; i < kCount; ++i) {
        x[i] = N::multiply_add(x[i], rest[i], N::all(R(kCoefficients[term])));
      }
    }
  }

  Real rounder, floor, ceiling;
};
