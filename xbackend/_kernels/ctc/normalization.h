// Finds out whether scores are log-probabilities: whether each frame's exponentials sum to 1.

// How far rounding may have moved that sum. Scores that went through half precision show it by
// their zeros in the last bits, whatever their type is now. A float32 sum that took one class at a
// time may also have lost half a unit to each. loss.cu and cpu.py have the same rule.
XB_INLINE double allowed_gap(double sample, int classes) {
  const float narrow = float(sample);
  uint32_t bits;
  __builtin_memcpy(&bits, &narrow, sizeof bits);
  const double summed = classes * 0x1p-24;
  if (narrow != sample || bits << 19) return summed + 0x1p-14;
  return summed + (bits << 16 ? 0x1.8p-8 : 0x1.8p-5);  // float16, or else bfloat16
}

// The sum over the frames of the logarithm of that sum, or NaN if one is too far from 1.
template <class R>
double log_of_sums(const Utterance& utterance) {
  const int classes = utterance.classes;
  const ptrdiff_t stride = utterance.logits_stride;
  double total = 0;
  for (int t = 0; t < utterance.frames; ++t) {
    const R* const row = reinterpret_cast<const R*>(utterance.logits + t * stride);
    const auto sum = RowSoftmax<R>::template total<false>({row, nullptr, stride, 0}, classes, 0);
    double gap = double(sum.total) - 1;
    const double allowed = allowed_gap(row[utterance.blank], classes);
    if (!(__builtin_fabs(gap) <= allowed)) return __builtin_nan("");
    // A confident frame's gap is less than the rounding of its best term, so that is taken anew.
    if (sum.rest != 0)
      gap = sum.rest + __builtin_expm1(double(RowSoftmax<R>::peak(row, classes)));
    total += __builtin_fabs(gap) < 1e-6 ? gap - gap * gap / 2 : __builtin_log1p(gap);
  }
  return total;
}
