// Exact sums of numbers of any size, such as masks of -1e30 beside ordinary logits.
//
// A number is cut into digits: whole multiples of a falling series of powers of two. Each digit is
// held in a double with room to spare, so sums of them need no carry and are never rounded. Only
// the powers of two that the input uses get a digit, so a mask costs one or two whatever its size.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace xb {

// Digits are stored times this, so that sums of the largest doubles stay finite.
constexpr double kDigitScale = 0x1p-40;

struct Digits {
  static constexpr int kMost = 54;  // a double's range is 52 digits of the narrowest width, 20 bits

  int count = 0;  // the last of them counts ones
  // Adding and subtracting rounders[k] rounds to digit k's unit. Past `count` the unit is 1.
  double rounders[kMost];

  // The least difference between sums of the numbers from this size up dwarfs any sum of the
  // others. They have the first `huge_count` digits to themselves, and need no factor.
  double huge = HUGE_VAL;
  int huge_count = 0;
};

// Sees the numbers, and then chooses their digits.
class DigitSurvey {
 public:
  void see(double x) {
    // Smaller numbers fit the last digit, however narrow it is.
    if (std::fabs(x) >= 1 << kSmall && std::isfinite(x)) {
      uint64_t bits;
      std::memcpy(&bits, &x, sizeof x);
      seen_[(bits >> 52 & 0x7FF) - 1023] = true;
    }
  }

  // For sums of `terms` numbers of `precision` bits. If `factor_bits` is not 0, those that are not
  // huge are first multiplied by a factor of that many bits, which is below 2.
  Digits choose(int terms, int precision, int factor_bits) const {
    const int sum_bits = std::ilogb(std::max(terms, 1)), width = 49 - sum_bits;
    const int huge = factor_bits ? first_beyond_gap(precision + sum_bits + 5) : kExponents;
    const int lowest_huge_bit = huge < kExponents ? huge - precision + 1 : kExponents + 2;
    Digits digits;
    digits.huge = std::ldexp(1.0, huge);
    int unit = kExponents + 2;
    for (double& rounder : digits.rounders) {
      digits.count += unit > 0;
      if (unit > lowest_huge_bit) {
        ++digits.huge_count;
        unit = std::max(lowest_huge_bit, highest_bit(unit, precision, kExponents) - width);
      } else if (unit > 0) {
        unit = std::max(0, highest_bit(unit, precision + factor_bits, huge) - width);
      }
      rounder = std::ldexp(0x1.8p52 * kDigitScale, unit);
    }
    return digits;
  }

 private:
  static constexpr int kExponents = 1024, kSmall = 18;

  // The lowest exponent that is more than `gap` above the one before it.
  int first_beyond_gap(int gap) const {
    for (int exponent = kSmall, before = kSmall; exponent < kExponents; ++exponent) {
      if (!seen_[exponent]) continue;
      if (exponent - before > gap) return exponent;
      before = exponent;
    }
    return kExponents;
  }

  // The highest bit up to `limit` that a number below 2^end may have. Bit b is worth 2^(b - 1).
  int highest_bit(int limit, int precision, int end) const {
    int exponent = std::min(limit + precision, end - 1);
    while (exponent > 0 && !seen_[exponent]) --exponent;
    return std::min(limit, exponent + 2);
  }

  bool seen_[kExponents] = {};
};

}  // namespace xb
