// The two forms in which a beam search can hold probabilities.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace xb {

// Probabilities as they are, which needs no exp or log for a hypothesis. A prefix is lost when it
// falls some 650 nats behind the best, or takes a float32 class that is 87 nats behind.
struct Linear {
  static constexpr bool kIsLog = false;
  static constexpr double kZero = 0, kOne = 1;
  static constexpr double kWidestPrune = 50, kLargestBonus = 50;
  static double plus(double a, double b) { return a + b; }
  static double times(double a, double b) { return a * b; }
  static double over(double a, double b) { return a / b; }
  // One label's factor stays in range. That can change what survives, but never a score.
  static double limit(double nats) { return std::clamp(nats, -200.0, 200.0); }
  static double from_log(double nats) { return std::exp(nats); }
  static double to_log(double x) { return std::log(x); }
  // For bounds. It joins the powers of two by straight lines, which are at most 6% too high.
  static double above(double nats) {
    const int64_t bits = int64_t((limit(nats) * M_LOG2E + 1023) * 0x1p52);
    double x;
    std::memcpy(&x, &bits, sizeof x);
    return x;
  }
  static bool needs_rescaling(double best) { return best < 1e-30 || best > 1e30; }
};

// Their logarithms, which lose nothing.
struct Logarithmic {
  static constexpr bool kIsLog = true;
  static constexpr double kZero = -HUGE_VAL, kOne = 0;
  static double plus(double a, double b) {
    const double high = std::max(a, b), low = std::min(a, b);
    return low > high - 40 ? high + std::log1p(std::exp(low - high)) : high;
  }
  static double times(double a, double b) { return a + b; }
  static double over(double a, double b) { return a - b; }
  static double limit(double nats) { return nats; }
  static double from_log(double nats) { return nats; }
  static double to_log(double x) { return x; }
  static double above(double nats) { return nats; }
  static bool needs_rescaling(double) { return false; }
};

}  // namespace xb
