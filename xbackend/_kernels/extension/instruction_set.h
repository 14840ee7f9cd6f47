// Compiles the kernels for one instruction set. The including file defines XB_INSTRUCTION_SET
// and XB_VECTOR_BYTES, and XB_TARGET to go beyond the compiler's baseline.
//
// Everything shared with other files is included before the target changes, and everything after it
// is private to this file, so no wide instruction can reach a processor that lacks it.

#include <initializer_list>
#include <new>
#include <type_traits>
#include <utility>

#ifdef XB_TARGET
#include <immintrin.h>
#elif defined(XB_X86)
#include <emmintrin.h>  // SSE2 alone, which is seconds quicker to parse
#endif

#include "kernel.h"

#define XB_PRAGMA_TEXT(text) _Pragma(#text)
#define XB_PRAGMA(text) XB_PRAGMA_TEXT(text)
#if defined(XB_TARGET) && defined(__clang__)
XB_PRAGMA(clang attribute push(__attribute__((target(XB_TARGET))), apply_to = function))
#elif defined(XB_TARGET)
XB_PRAGMA(GCC target(XB_TARGET))
#endif

#include "_native/scaled.h"

namespace xb {
namespace {

// In the order of their dependencies.
#include "_native/cpu/lanes.h"
#include "_native/cpu/exponential.h"
#include "_native/cpu/softmax.h"
#include "_native/cpu/exact_sum.h"
#include "_kernels/ctc/normalization.h"
#include "_kernels/ctc/frames.h"
#include "_kernels/ctc/emissions.h"
#include "_kernels/ctc/lattice.h"
#include "_kernels/ctc/wide.h"
#include "_kernels/ctc/sweep.h"
#include "_kernels/ctc/loss.h"
#include "_kernels/ctc/short.h"
#include "_kernels/alignment/viterbi.h"
#include "_kernels/beam_search/frames.h"
#include "_kernels/prefix_scoring/tiles.h"
#include "_kernels/prefix_scoring/recursion.h"
#include "_kernels/prefix_scoring/sums.h"
#include "_kernels/transducer/dropout.cuh"
#include "_kernels/transducer/lattice.cuh"
#include "_kernels/transducer/rows.h"

template <class R>
void scale(char* frame, int classes, double factor) {
  RowSoftmax<R>::scale(reinterpret_cast<R*>(frame), classes, R(factor));
}

template <class R>
bool is_short(const Utterance& utterance) {
  return std::is_same_v<R, float> && ShortLoss::suits(utterance);
}

template <class L>
constexpr LossKernel kLoss = {L::workspace_bytes, L::prepare,   L::sweep_in,
                              L::join,            L::sweep_out, !std::is_same_v<L, ShortLoss>};

// A wide search needs one more digit, for the fraction.
template <class R, int kDigits>
constexpr AlignKernel kAlign = {kDigits, Viterbi<R, kDigits + 1>::workspace_bytes,
                                Viterbi<R, kDigits + 1>::run};

template <class R>
constexpr Kernels kKernels = {
    log_of_sums<R>,
    is_short<R>,
    kLoss<ShortLoss>,
    kLoss<Loss<ScaledLattice<R>, Emissions<R>>>,
    kLoss<Loss<WideLattice, WideEmissions<R>>>,
    {kAlign<R, 0>, kAlign<R, 4>, kAlign<R, Digits::kMost - 1>},
    scale<R>,
    kFrameKernel<R>,
    kPrefixKernel<R>,
    kTransducerKernel<R>};

}  // namespace

const InstructionSet XB_INSTRUCTION_SET = {kKernels<float>, kKernels<double>};

}  // namespace xb

#if defined(XB_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
