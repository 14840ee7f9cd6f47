// Exact sums of numbers of any size, such as masks of -1e30 beside ordinary logits.
//
// A number is cut into digits: whole multiples of a falling series of powers of two. Each digit is
// held in a double with room to spare, so sums of them need no carry and are never rounded. Only
// the powers of two that the input uses get a digit, so a mask costs one or two whatever its size.
#pragma once

#include <algorithm>
#include <bitset>
#include <cmath>

namespace xb {

// Digits are stored times this, so that sums of the largest doubles stay finite.
constexpr double kDigitScale = 0x1p-40;

struct Digits {
  static constexpr int kMost = 54;  // a double's range is 52 digits of the narrowest width, 20 bits

  int count = 0;  // the last of them counts ones
  // Adding and subtracting rounders[k] rounds to digit k's unit. Past `count` the unit is 1.
  double rounders[kMost];
};

// Sees the numbers, and then chooses their digits.
class DigitSurvey {
 public:
  void see(double x) {
    // Smaller numbers fit the last digit, however narrow it is.
    if (std::fabs(x) >= 0x1p18 && std::isfinite(x)) exponents_.set(std::ilogb(x));
  }

  bool saw_only_small() const { return exponents_.none(); }

  // For sums of `terms` numbers of `precision` bits, which may be twice as large as those seen.
  Digits choose(int terms, int precision) const {
    const int width = 49 - std::ilogb(std::max(terms, 1));
    // The highest bit up to `limit` that any number may have, where bit b is worth 2^(b - 1).
    const auto highest = [&](int limit) {
      int exponent = std::min(limit + precision, int(exponents_.size()) - 1);
      while (exponent > 0 && !exponents_[exponent]) --exponent;
      return std::min(limit, exponent + 2);
    };
    Digits digits;
    int unit = exponents_.size() + 2;
    for (double& rounder : digits.rounders) {
      digits.count += unit > 0;
      unit = std::max(0, highest(unit) - width);
      rounder = std::ldexp(0x1.8p52 * kDigitScale, unit);
    }
    return digits;
  }

 private:
  std::bitset<1024> exponents_;
};

}  // namespace xb
