// The two kinds of number that a lattice on a GPU can hold.
#pragma once
#include "runtime.cuh"

namespace xb {

// A float32 mantissa and an integer exponent: a lattice of these needs no exp or log.
struct alignas(8) Linear {
  Scaled<Single> value;

  // A logit this far below its frame's best counts as -inf. The paths that this drops have a
  // probability of under e^kFloor a frame, so a loss below kTrusted is unaffected.
  static constexpr float kFloor = -1048576.f;
  static constexpr double kTrusted = 1e6;

  static __device__ Linear zero() { return {{1.f, Single::kZero}}; }
  static __device__ Linear one() { return {{1.f, 0}}; }

  // e^(logit - best), to float32's relative precision however small it is.
  static __device__ Linear from_logit(float logit, float best) {
    const float gap = logit - best;
    if (!(gap >= kFloor)) return zero();
    const float best_as_subtracted = logit - gap;
    const float lost = (logit - (gap + best_as_subtracted)) + (best_as_subtracted - best);
    const float octaves = rintf(gap * 1.44269504f);
    const float coarse_rest = fmaf(octaves, -0.693147182f, gap);  // ln 2, in two parts
    const float rest = fmaf(octaves, 1.90465430e-9f, coarse_rest) + lost;
    // Taylor's series rounds the same on every card, which the hardware's exp need not.
    float series = 1.f;
#pragma unroll
    for (int order = 8; order > 0; --order) series = fmaf(series * (1.f / order), rest, 1.f);
    return {normalized<Single>({series, int(octaves)})};
  }

  template <int kDepth>
  __device__ Linear plus(Linear other) const {
    float unused;
    return {add<kDepth, Single>(value, other.value, unused)};
  }
  __device__ Linear times(Linear other) const { return {multiply<Single>(value, other.value)}; }
  __device__ Linear normal() const { return {normalized<Single>(value)}; }

  __device__ double logarithm() const {
    return log(double(value.mantissa)) + value.exponent * 0.6931471805599453;
  }

  // a * b / total, all three normal.
  static __device__ float share(Linear a, Linear b, Linear total) {
    const int exponent = a.value.exponent + b.value.exponent - total.value.exponent;
    if (exponent < -Single::kNegligible) return 0.f;
    return shifted<Single>(a.value.mantissa * b.value.mantissa / total.value.mantissa, exponent);
  }
};

// A float64 logarithm. Masks such as -1e30 are summed apart, or they would swallow the rest.
struct alignas(16) InLogs {
  double masks;  // in units of kMask, so that float64's minimum can be added to itself
  double rest;

  static constexpr double kMask = 17179869184.0;  // 2^34
  // Sums of the same masks in another order differ by less than this fraction.
  static constexpr double kRounding = 1e-13;

  static __device__ InLogs zero() { return {0.0, -double(infinity())}; }
  static __device__ InLogs one() { return {0.0, 0.0}; }

  static __device__ InLogs from_logit(double logit, double best) {
    if (logit == zero().rest) return zero();
    const InLogs a = split(logit), b = split(best);
    return {a.masks - b.masks, a.rest - b.rest};
  }

  __device__ bool is_zero() const { return rest == zero().rest; }

  template <int kDepth>
  __device__ InLogs plus(InLogs other) const {
    if (is_zero()) return other;
    if (other.is_zero()) return *this;
    const double lead = log_ratio(other);
    const InLogs larger = lead >= 0 ? *this : other;
    return {larger.masks, larger.rest + log1p(exp(Real(-fabs(lead))))};
  }
  __device__ InLogs times(InLogs other) const { return {masks + other.masks, rest + other.rest}; }
  __device__ InLogs normal() const { return *this; }
  __device__ double logarithm() const { return masks * kMask + rest; }

  static __device__ double share(InLogs a, InLogs b, InLogs total) {
    const InLogs product = a.times(b);
    return product.is_zero() ? 0.0 : exp(Real(fmin(product.log_ratio(total), 0.0)));
  }

  // The least of the masks that `from_logit` must not lose, or infinity if there is none.
  static __device__ double least_mask(double logit, double best) {
    const double a = split(logit).masks, b = split(best).masks;
    if (a == b || logit == zero().rest) return infinity();
    return fmin(fabs(a - b), fmin(a ? fabs(a) : infinity(), b ? fabs(b) : infinity()));
  }

  // Whether paths that differ by that mask would tie, beside the masks in this number.
  __device__ bool hides(double mask) const { return mask <= 2 * kRounding * fabs(masks); }

  static __device__ InLogs split(double x) {
    return fabs(x) < kMask ? InLogs{0.0, x} : InLogs{x / kMask, 0.0};
  }

  __device__ double log_ratio(InLogs other) const {
    const double apart = masks - other.masks;
    return (fabs(apart) <= kRounding * fabs(masks) ? 0.0 : apart * kMask) + (rest - other.rest);
  }
};

}  // namespace xb
