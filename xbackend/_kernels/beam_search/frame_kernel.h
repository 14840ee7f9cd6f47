// What the beam search, which is compiled once, asks of each instruction set.
#pragma once

#include <cstdint>

namespace xb {

// A class has probability exp(logit - peak) / total. A frame with no softmax has a total of NaN.
struct FrameSoftmax {
  double peak, total;
};

struct FrameKernel {
  // `find` and `kth_largest` read whole vectors, so their arrays have this many spare numbers.
  static constexpr int kPadding = 16;

  // Writes exp(logit - peak) to `terms`, in the logits' type.
  FrameSoftmax (*softmax)(const void* logits, int classes, void* terms);
  // Lists the indices of the values that are `least` or more, in order, and returns their count.
  int (*find)(const void* values, int count, double least, int32_t* indices);
  // The largest value has rank 1. It overwrites both arrays, and takes no NaN.
  double (*kth_largest)(void* values, void* scratch, int count, int rank);
};

}  // namespace xb
