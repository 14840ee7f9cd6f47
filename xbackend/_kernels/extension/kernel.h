// What the scheduler and the kernels of each instruction set know of each other.
#pragma once

#include "_kernels/beam_search/frame_kernel.h"
#include "_kernels/prefix_scoring/kernel.h"
#include "_kernels/transducer/kernel.h"
#include "_native/cpu/digits.h"
#include "_native/cpu/workspace.h"

namespace xb {

// One utterance, already checked: labels are classes, and the target fits in the frames.
struct Utterance {
  const char* logits;  // each frame is `classes` contiguous numbers
  ptrdiff_t logits_stride;
  char* gradient;  // null when none is wanted
  ptrdiff_t gradient_stride;
  const int32_t* labels;
  int frames, padded_frames, label_count, classes, blank;
  double weight;
  bool normalize;        // whether the logits go through a softmax
  bool with_softmax;     // whether the gradient is softmax - posteriors, or only -posteriors
  const Digits* digits;  // null for the fast kernels
  // For an alignment with gaps, which viterbi.h defines; else null.
  const uint8_t* gaps;  // whether each of the label_count + 1 blanks is a gap
  uint8_t* left_out;    // receives, for each frame, whether a gap took it as speech
  double gap_penalty;
};

// What a kernel returns for an utterance that has NaN or no alignment, or that is beyond its range.
// The next kernel then takes it. The last is a wide one, whose exponents are exact sums of digits.
constexpr double kUnresolved = -HUGE_VAL;

// The loss of one utterance, in steps. The two halves of a sweep may run on different threads.
struct LossKernel {
  size_t (*workspace_bytes)(const Utterance&);
  void (*prepare)(const Utterance&, char* workspace);
  void (*sweep_in)(char* workspace, int half);
  double (*join)(char* workspace);
  void (*sweep_out)(char* workspace, int half);
  bool splits;  // if not, the first half does all the work
};

// Viterbi. `run` writes each frame's lattice state (2i + 1 is label i, the even ones are blanks)
// and that state's log-probability, and returns minus their sum. With no path the states are -1.
struct AlignKernel {
  int digits;
  size_t (*workspace_bytes)(const Utterance&);
  double (*run)(const Utterance&, char* workspace, int32_t* states, double* log_probabilities);
};

struct Kernels {
  double (*log_of_sums)(const Utterance&);  // NaN unless its frames are log-probabilities
  bool (*is_short)(const Utterance&);  // if so, `short_loss` is tried before `fast_loss`
  LossKernel short_loss, fast_loss, wide_loss;
  AlignKernel align[3];
  void (*scale)(char* frame, int classes, double factor);
  FrameKernel frame;
  PrefixKernel prefix;
  transducer::Kernel transducer;
};

struct InstructionSet {
  Kernels float32, float64;
};

extern const InstructionSet kPortable, kAvx2, kAvx512;

}  // namespace xb
