// CTC on a GPU. The loss is three launches and the gradient is one:
//
//   ctc_frames    a block for each frame: the softmax's terms, and the labels' probabilities
//   ctc_lattice   a block for each utterance and direction, in float32; not for float64 logits
//   ctc_losses    a block for each utterance: the loss, in float64 logarithms where float32 cannot
//                 serve; the last block to finish also sums the batch
//   ctc_gradient  a block for each frame: softmax - posteriors, or the posteriors alone
//
// cuda.py fills in Batch, and defines the XB_ macros.
#include "lattice.cuh"

namespace xb {

constexpr bool kUsesLinear = sizeof(Real) == 4;

struct Frame {
  // The softmax is e^(logit - best) / (1 + rest). With the 1 apart, a tiny `rest` keeps its digits.
  // Scores that are taken as they are have a `rest` below 0, unless they are log-probabilities.
  Real best, rest;
};

// The bits of `mode_of`, in problem.py.
enum { kNormalize = 1, kPosteriors = 2, kFindsNormalized = 4, kByLength = 8, kZeroInfinity = 16 };

// The rule of normalization.h, for how far a frame's exponentials may sum from 1.
__device__ Real allowed_gap(Real sample, long long classes) {
  const float narrow = float(sample);
  const unsigned bits = unsigned(Single::bits(narrow));
  const float summed = classes / 16777216.f;
  if (narrow != sample || bits << 19) return summed + 1.f / 16384;
  return summed + (bits << 16 ? 1.5f / 256 : 1.5f / 32);
}

enum Status { kLinear, kInLogs, kNoAlignment, kNotANumber };

struct Outcome {
  Linear total;
  Status status;
  bool is_normalized;
  double loss;
};

static_assert(sizeof(Frame) <= XB_RECORD_BYTES && sizeof(Outcome) <= 2 * XB_RECORD_BYTES &&
              sizeof(InLogs) == XB_RECORD_BYTES && 2 * sizeof(Linear) == sizeof(InLogs), "");

// The argument of every kernel.
struct Batch {
  Strided<const Logit> logits;
  // From the host: a 0 that counts finished blocks, where each utterance's labels start and end,
  // the same for its cells, and then as ints the frame counts and the labels.
  long long* plan;
  Outcome* outcomes;
  Frame* frames;
  // An utterance has one table of InLogs, or one of Linear for each direction. For a gradient,
  // as many again follow, with the states of the blanks.
  InLogs* cells;
  long long size, padded_frames, classes, blank, wants_gradient, mode;
  // The loss writes `values`: one for each utterance, or if there is a divisor their sum over it.
  // The gradient reads its incoming gradient there.
  Real* values;
  long long values_stride, divisor;
  Strided<Logit> gradient;
  long long tile;  // the classes that fit in shared memory

  __device__ bool has(int option) const { return mode & option; }
  __device__ int length_divisor(Target target) const {
    return has(kByLength) && target.length ? target.length : 1;
  }
  __device__ Target target(int b) const {
    const int* const frame_counts = reinterpret_cast<const int*>(plan + 2 * size + 3);
    return {frame_counts + size + plan[1 + b], int(plan[2 + b] - plan[1 + b]), frame_counts[b]};
  }
  __device__ long long class_of(Target target, int column) const {
    return column < target.length ? target.labels[column] : blank;
  }
  __device__ InLogs* log_table(int b) const {
    return cells + plan[size + 2 + b] * (1 + wants_gradient);
  }
  __device__ Linear* linear_table(int b, Target target, bool reversed) const {
    return reinterpret_cast<Linear*>(log_table(b)) + (reversed ? target.table_size() : 0);
  }
};

// Each cell holds its label's probability at first, and is replaced by the label's state. The
// frame's own probability is in the forward state only, so the two states multiply to a posterior.
struct LinearCells {
  Target target;
  Linear* table;
  bool reversed, wanted;

  __device__ Linear* first(int column) const {
    return table + target.cell(reversed ? target.frames - 1 : 0, column);
  }
  __device__ void advance(Linear*& cell) const { cell += target.cell(reversed ? -1 : 1, 0); }
  __device__ Linear read(Linear* cell) const { return *cell; }
  __device__ void hand_over(Linear* cell, Linear state) const { *cell = state; }
  __device__ void record(Linear* cell, Linear before, Linear after) const {
    if (wanted) *cell = reversed ? before.normal() : after;
  }
  __device__ void record_blank(Linear* cell, Linear before, Linear after) const {
    record(cell + 2 * target.table_size(), before, after);
  }
};

// The forward walk stores its states, and the backward walk turns them into posteriors.
struct LogCells {
  const Batch& batch;
  int b;
  Target target;
  InLogs* table;
  bool reversed;
  InLogs total;

  struct Cursor { int frame, column; };

  __device__ Cursor first(int column) const { return {reversed ? target.frames - 1 : 0, column}; }
  __device__ void advance(Cursor& at) const { at.frame += reversed ? -1 : 1; }
  __device__ InLogs& cell(Cursor at) const { return table[target.cell(at.frame, at.column)]; }
  __device__ Real logit(Cursor at) const {
    return widen(batch.logits.row(b, at.frame)[batch.class_of(target, at.column)]);
  }
  __device__ Real best(Cursor at) const {
    return batch.has(kNormalize) ? batch.frames[b * batch.padded_frames + at.frame].best : 0;
  }
  __device__ InLogs read(Cursor at) const {
    return at.column == target.edge_column() ? cell(at) : InLogs::from_logit(logit(at), best(at));
  }
  __device__ void hand_over(Cursor at, InLogs state) const { cell(at) = state; }
  __device__ void record(Cursor at, InLogs before, InLogs after) const {
    cell(at) = reversed ? InLogs{0.0, InLogs::share(cell(at), before, total)} : after;
  }
  __device__ void record_blank(Cursor at, InLogs before, InLogs after) const {
    const int column = !reversed ? at.column : at.column == target.length ? 0 : at.column + 1;
    if (batch.wants_gradient) record({at.frame + target.frames, column}, before, after);
  }
};

// Whether some mask is too small to count beside those that every alignment crosses.
__device__ bool loses_a_mask(const LogCells& cells, double (&warps)[kWarp]) {
  double least = infinity();
  for (int column = threadIdx.x; column <= cells.target.length; column += blockDim.x) {
    for (LogCells::Cursor at = {0, column}; at.frame < cells.target.frames; ++at.frame) {
      least = fmin(least, InLogs::least_mask(cells.logit(at), cells.best(at)));
    }
  }
  return cells.total.hides(over_block(least, warps, [](double x, double y) { return fmin(x, y); }));
}

// Posteriors are summed as integers, whose sum does not depend on the order of the threads.
using Units = unsigned long long;
constexpr Units kWhole = 1ULL << 60;

// The posteriors of one frame's states. Label i follows blank i.
struct Posteriors {
  Target target;
  bool linear;
  Linear total;
  const Linear* forward;
  const InLogs* in_logs;

  __device__ Units label(int i) const { return at(0, i, i); }
  // The backward walk meets blank i before label i - 1, and stores it in that label's column.
  __device__ Units blank(int i) const { return at(1, i, i ? i - 1 : target.length); }

  __device__ Units at(int table, int ahead, int behind) const {
    const long long size = target.table_size();
    const Linear* const row = forward + 2 * table * size;
    const Real share = linear ? Linear::share(row[ahead], row[size + behind], total)
                              : Real(in_logs[table * size + ahead].rest);
    return Units(share * kWhole);
  }
};

}  // namespace xb

using namespace xb;

extern "C" __global__ void __launch_bounds__(XB_FRAME_THREADS) ctc_frames(const Batch batch) {
  __shared__ Real bests[kWarp];
  __shared__ Real sums[kWarp];
  __shared__ int counts[kWarp];
  const int b = blockIdx.x / unsigned(batch.padded_frames);
  const int frame = blockIdx.x % unsigned(batch.padded_frames);
  const Target target = batch.target(b);
  if (frame >= target.frames) return;
  const Row<const Logit> logits = batch.logits.row(b, frame);

  // The softmax of all classes, or of the target's, which are all that scores as they are need.
  const auto softmax_of = [&](bool all) -> Frame {
    const int count = all ? int(batch.classes) : target.length + 1;
    const auto score = [&](int i) { return widen(logits[all ? i : batch.class_of(target, i)]); };
    Real best = -infinity(), rest = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += blockDim.x) best = fmax(best, score(i));
    best = over_block(best, bests, [](Real x, Real y) { return fmax(x, y); });
    if (!all && best == -infinity()) best = 0;
    // NaN, +inf and a frame that is all -inf each make a gap NaN, and with it the sum.
    int ties = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const Real gap = score(i) - best;
      ties += gap == 0;
      rest += gap == 0 ? 0 : exp(gap);
    }
    rest = sum_over_block(rest, sums) + (sum_over_block(ties, counts) - 1);
    return {best, all ? rest : rest * 0 - 1};
  };
  Frame softmax = softmax_of(batch.has(kNormalize | kFindsNormalized));
  if (batch.has(kFindsNormalized)) {
    const Real gap = exp(softmax.best) * (1 + softmax.rest) - 1;
    // Every thread has the same numbers here, so the whole block takes the same branch.
    if (!(fabs(gap) <= allowed_gap(widen(logits[batch.blank]), batch.classes))) {
      __syncthreads();
      softmax = softmax_of(false);
    }
  }
  const Real best = softmax.best;
  if (threadIdx.x == 0) batch.frames[blockIdx.x] = softmax;
  if (!kUsesLinear) return;

  Linear* const forward = batch.linear_table(b, target, false) + target.cell(frame, 0);
  Linear* const backward = batch.linear_table(b, target, true) + target.cell(frame, 0);
  for (int column = threadIdx.x; column <= target.edge_column(); column += blockDim.x) {
    const long long index = batch.class_of(target, column);
    const Linear probability = column == target.edge_column()
                                 ? Linear::zero()
                                 : Linear::from_logit(float(widen(logits[index])), float(best));
    forward[column] = probability;
    if (batch.wants_gradient) backward[column] = probability;
  }
}

extern "C" __global__ void __launch_bounds__(XB_LATTICE_THREADS) ctc_lattice(const Batch batch) {
  __shared__ Neighbours<Linear, XB_LATTICE_THREADS> neighbours;
  const int b = blockIdx.x;
  const bool reversed = blockIdx.y == 1;
  const Target target = batch.target(b);
  const LinearCells cells = {target, batch.linear_table(b, target, reversed), reversed,
                           batch.wants_gradient != 0};
  const Linear total = walk<8>(target, reversed, cells, neighbours);
  if (threadIdx.x == 0 && !reversed) batch.outcomes[b].total = total;
}

extern "C" __global__ void __launch_bounds__(XB_LATTICE_THREADS) ctc_losses(const Batch batch) {
  __shared__ double sums[kWarp];
  __shared__ double leasts[kWarp];
  __shared__ int counts[kWarp];
  __shared__ bool is_last;
  __shared__ Neighbours<InLogs, XB_LATTICE_THREADS> neighbours;
  const int b = blockIdx.x;
  const Target target = batch.target(b);

  const bool normalize = batch.has(kNormalize);
  double normalizer = 0;
  int unnormalized = 0;
  const int first = threadIdx.x < XB_SUM_THREADS ? threadIdx.x : target.frames;
  for (int frame = first; frame < target.frames; frame += XB_SUM_THREADS) {
    const Frame softmax = batch.frames[b * batch.padded_frames + frame];
    normalizer += normalize ? log1p(double(softmax.rest)) : softmax.rest * 0 - softmax.best;
    unnormalized += softmax.rest < 0;
  }
  normalizer = sum_over_block(normalizer, sums);
  unnormalized = sum_over_block(unnormalized, counts);

  // Every thread has the same numbers here, so the whole block takes the same branch.
  double loss = kUsesLinear ? -batch.outcomes[b].total.logarithm() : Linear::kTrusted;
  Status status = loss < Linear::kTrusted ? kLinear : kInLogs;
  loss += normalizer;
  if (normalizer != normalizer) status = kNotANumber;
  if (status == kInLogs) {
    LogCells cells = {batch, b, target, batch.log_table(b), false, InLogs::zero()};
    for (int direction = 0; direction <= batch.wants_gradient && status == kInLogs; ++direction) {
      cells.reversed = direction == 1;
      for (int frame = threadIdx.x; frame < target.frames; frame += blockDim.x) {
        cells.hand_over({frame, target.edge_column()}, InLogs::zero());
      }
      __syncthreads();
      const InLogs total = walk<2>(target, cells.reversed, cells, neighbours);
      if (!cells.reversed) cells.total = total;
      if (cells.total.is_zero()) status = kNoAlignment;
    }
    loss = (normalize ? normalizer : 0) - cells.total.logarithm();
    // The host does not wait for this kernel, so it cannot raise an error.
    if (batch.wants_gradient && status == kInLogs && cells.total.masks != 0 &&
        loses_a_mask(cells, leasts)) {
      status = kNotANumber;
      loss = not_a_number();
      if (threadIdx.x == 0) {
        printf("xbackend: CTC gives NaN for utterance %d. Every alignment crosses a mask that is "
               "too large for a GPU to add a much smaller one to it. Use masks of one size, or "
               "set XBACKEND_CTC_GPU=host.\n", b);
      }
    }
  }
  if (threadIdx.x == 0) {
    if (batch.has(kZeroInfinity) && Real(loss) == infinity()) status = kNoAlignment, loss = 0;
    batch.outcomes[b].status = status;
    batch.outcomes[b].is_normalized = !unnormalized;
    batch.outcomes[b].loss = loss = loss < 0 && normalize ? 0 : loss / batch.length_divisor(target);
    if (!batch.divisor) batch.values[b] = Real(loss);
    __threadfence();
    unsigned* const finished = reinterpret_cast<unsigned*>(batch.plan);
    is_last = batch.divisor && atomicAdd(finished, 1u) == batch.size - 1;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;

  // The order of this sum is fixed, whichever block makes it.
  const volatile Outcome* const outcomes = batch.outcomes;
  double total = 0;
  for (int i = threadIdx.x; i < batch.size; i += blockDim.x) total += outcomes[i].loss;
  total = sum_over_block(total, sums);
  if (threadIdx.x == 0) *batch.values = Real(total / batch.divisor);
}

extern "C" __global__ void __launch_bounds__(XB_FRAME_THREADS) ctc_gradient(const Batch batch) {
  extern __shared__ Units posteriors[];
  __shared__ Units label_sums[kWarp];
  __shared__ Units blank_sums[kWarp];
  const int b = blockIdx.x / unsigned(batch.padded_frames);
  const int frame = blockIdx.x % unsigned(batch.padded_frames);
  const Target target = batch.target(b);
  const Row<Logit> gradient = batch.gradient.row(b, frame);
  const int classes = int(batch.classes), blank = int(batch.blank), tile = int(batch.tile);
  const Status status = frame < target.frames ? batch.outcomes[b].status : kNoAlignment;
  if (status == kNoAlignment || status == kNotANumber) {
    const Real filler = status == kNotANumber ? not_a_number() : 0.f;
    for (int c = threadIdx.x; c < classes; c += blockDim.x) store(gradient[c], filler);
    return;
  }

  const Row<const Logit> logits = batch.logits.row(b, frame);
  const Frame softmax = batch.frames[blockIdx.x];
  const Real incoming = batch.values[b * batch.values_stride];
  const Real divisor = Real(batch.divisor * batch.length_divisor(target));
  const Real scale = batch.divisor ? incoming / divisor : incoming * 0;
  const bool with_softmax = batch.outcomes[b].is_normalized && !batch.has(kPosteriors);
  const Real inverse_sum = 1 / (1 + softmax.rest);
  const Posteriors states = {target, status == kLinear,
                             status == kLinear ? batch.outcomes[b].total : Linear::one(),
                             batch.linear_table(b, target, false) + target.cell(frame, 0),
                             batch.log_table(b) + target.cell(frame, 0)};

  Units on_blank = 0, on_all = 0;
  for (int first = 0; first < classes; first += tile) {
    const int count = classes - first < tile ? classes - first : tile;
    for (int c = threadIdx.x; c < count; c += blockDim.x) posteriors[c] = 0;
    __syncthreads();
    Units labels = 0, blanks = 0;
    for (int i = threadIdx.x; i <= target.length; i += blockDim.x) {
      if (first == 0) blanks += states.blank(i);
      if (i == target.length) break;
      const int c = target.labels[i] - first;
      const Units units = states.label(i);
      if (units != 0 && c >= 0 && c < count) atomicAdd(&posteriors[c], units);
      labels += units;
    }
    if (first == 0) {
      on_blank = sum_over_block(blanks, blank_sums);
      on_all = on_blank + sum_over_block(labels, label_sums);
    }
    __syncthreads();
    // Dividing by the frame's own total removes the rounding that the walks have gathered.
    const Real per_unit = 1 / Real(on_all);
    // The loads come first, since the compiler must assume that a store could change the logits.
    constexpr int kAtOnce = 4;
    for (int start = threadIdx.x; start < count; start += kAtOnce * blockDim.x) {
      Real loaded[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int c = start + i * blockDim.x;
        if (c < count && with_softmax) loaded[i] = widen(logits[first + c]);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int c = start + i * blockDim.x;
        if (c >= count) continue;
        const Units units = first + c == blank ? on_blank : posteriors[c];
        Real value = with_softmax ? exp(loaded[i] - softmax.best) * inverse_sum : 0;
        if (with_softmax && loaded[i] == softmax.best) {
          // Both terms may be nearly 1, so their complements are subtracted in their place.
          value = Real(on_all - units) * per_unit - softmax.rest * inverse_sum;
        } else if (units != 0) {
          value -= Real(units) * per_unit;
        }
        store(gradient[first + c], batch.has(kPosteriors) ? 0 - value : scale * value);
      }
    }
  }
}
