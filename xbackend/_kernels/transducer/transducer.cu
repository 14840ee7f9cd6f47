// The transducer's three steps on a GPU, and its dropout. problem.cuh says what each does.
//
// A warp takes a row, and a block takes an utterance's lattice. No sum's order depends on the rest
// of the batch. The records are float32 unless the logits are float64.
#include "runtime.cuh"

#include "problem.cuh"

using namespace xb;
using namespace xb::transducer;

#include "dropout.cuh"
#include "lattice.cuh"

// `CudaSteps` in cuda.py packs this.
struct Launch {
  Options options;
  const int* plan;  // the frames and the labels of each utterance, then the padded targets
  Real* records;
  const long long* cells;  // one for each row; null if the rows are all the cells
  long long rows;
  const Logit* logits;
  long long strides[4];
  // The gradient's rows, or a mask's, or the losses.
  void* output;
  const Real* incoming;
  long long incoming_stride;
  double factor;  // on the incoming gradient, or on a unit that dropout keeps
  // The lattice has a start for each utterance's workspace, followed by those.
  long long* workspace;
  long long wants_gradient, seed, least, units;
};

struct Located {
  long long utterance;
  Row<const Logit> logits;
  Real* record;
  int label;
  bool is_padding;
};

__device__ long long row_of_warp() { return (blockIdx.x * 1LL * blockDim.x + threadIdx.x) / kWarp; }

__device__ Located locate(const Launch& launch, long long row) {
  const Options& options = launch.options;
  const long long cell = launch.cells ? launch.cells[row] : row;
  const long long u = cell % options.padded_states, line = cell / options.padded_states;
  const long long t = line % options.padded_frames, b = line / options.padded_frames;
  const long long* const strides = launch.strides;
  const long long offset =
      launch.cells ? row * strides[2] : b * strides[0] + t * strides[1] + u * strides[2];
  return {b,
          {launch.logits + offset, strides[3]},
          launch.records + cell * (kDurations + options.duration_count),
          launch.plan[2 * options.batch + b * options.padded_states + u],
          t >= launch.plan[b] || u > launch.plan[options.batch + b]};
}

extern "C" __global__ void __launch_bounds__(XB_THREADS) transducer_reduce(const Launch launch) {
  const Options& options = launch.options;
  if (row_of_warp() >= launch.rows) return;
  const Located at = locate(launch, row_of_warp());
  const int lane = threadIdx.x % kWarp, tokens = options.normalize ? int(options.tokens) : 0;
  if (at.is_padding) {
    if (lane == 0) at.record[kPeak] = infinity();
    return;
  }
  Real peak = -infinity(), others = 0;
#pragma unroll 4
  for (int v = lane; v < tokens; v += kWarp) {
    if (v != options.blank && v != at.label) peak = fmax(peak, widen(at.logits[v]));
  }
  peak = over_warp(peak, [](Real x, Real y) { return fmax(x, y); });
  const Real top = peak == -infinity() ? 0 : peak;
#pragma unroll 4
  for (int v = lane; v < tokens; v += kWarp) {
    if (v != options.blank && v != at.label) others += exp(widen(at.logits[v]) - top);
  }
  others = over_warp(others, [](Real x, Real y) { return x + y; });
  if (lane < options.duration_count) {
    at.record[kDurations + lane] = widen(at.logits[options.tokens + lane]);
  }
  if (lane != 0) return;
  at.record[kPeak] = peak < infinity() ? peak : not_a_number();
  at.record[kOthers] = others;
  at.record[kBlank] = widen(at.logits[options.blank]);
  at.record[kLabel] = at.label < 0 ? -infinity() : widen(at.logits[at.label]);
}

// The lattice's `Team`: the threads of a block.
struct BlockTeam {
  using Real = double;
  using Mask = bool;
  using Bits = Scalar<double>;
  static constexpr int kLanes = 1;

  template <class R>
  struct Records {
    R* own;
    long long stride;
    int last;

    __device__ double read(int field) const { return own[field]; }
    __device__ void write(int field, bool where, double x) const {
      if (where) own[field] = R(x);
    }
  };

  double (&warps)[kWarp];

  __device__ int first() const { return threadIdx.x; }
  __device__ int step() const { return XB_THREADS; }
  __device__ void sync() const { __syncthreads(); }
  __device__ double sum(double x) const {
    __syncthreads();  // The last sum may still be being read.
    return sum_over_block(x, warps);
  }

  __device__ static double infinity() { return xb::infinity(); }
  __device__ static double not_a_number() { return xb::not_a_number(); }
  __device__ static xb::Real abs(xb::Real x) { return fabs(x); }
  __device__ static double log(double x) { return ::log(x); }
  __device__ static double all(double x) { return x; }
  __device__ static double lanes(int first) { return first; }
  __device__ static double select(bool mask, double a, double b) { return mask ? a : b; }
  __device__ static double max(double a, double b) { return a > b ? a : b; }
  __device__ static bool any(bool mask) { return mask; }
  __device__ static double load(const double* from) { return *from; }
  __device__ static double load(bool mask, const double* from, double otherwise) {
    return mask ? *from : otherwise;
  }
  __device__ static void store(double* to, double x) { *to = x; }

  __device__ static double exp(double x, double& octaves) {
    octaves = rint(x * 1.4426950408889634);
    return ::exp(fma(octaves, -2.3190468138462996e-17, fma(octaves, -0.6931471805599453, x)));
  }

  __device__ static double power(double n) { return n > -400 ? shifted<Bits>(1, Bits::Int(n)) : 0; }

  __device__ static void normalize(double& mantissa, double& exponent) {
    const Scaled<Bits> normal = normalized<Bits>({mantissa, 0});
    mantissa = normal.mantissa;
    exponent += double(normal.exponent);
  }
};

extern "C" __global__ void __launch_bounds__(XB_THREADS) transducer_lattice(const Launch launch) {
  __shared__ double warps[kWarp];
  const Options& options = launch.options;
  const long long b = blockIdx.x, cells = options.padded_frames * options.padded_states;
  double loss = 0;
  if (launch.plan[b]) {
    BlockTeam team = {warps};
    TransducerLattice<BlockTeam, Real, true> lattice(
        options, launch.plan[b], launch.plan[options.batch + b],
        launch.records + b * cells * (kDurations + options.duration_count),
        reinterpret_cast<double*>(launch.workspace + launch.workspace[b]));
    loss = lattice.forward(team);
    if (launch.wants_gradient) lattice.backward(team, loss);
  }
  if (threadIdx.x == 0) static_cast<Real*>(launch.output)[b] = Real(loss);
}

extern "C" __global__ void __launch_bounds__(XB_THREADS) transducer_expand(const Launch launch) {
  const Options& options = launch.options;
  if (row_of_warp() >= launch.rows) return;
  const Located at = locate(launch, row_of_warp());
  const int classes = int(options.tokens + options.duration_count);
  Logit* const gradient = static_cast<Logit*>(launch.output) + row_of_warp() * classes;
  const Real peak = at.record[kPeak], clamp = Real(options.clamp);
  if (peak == infinity()) {
    for (int v = threadIdx.x % kWarp; v < classes; v += kWarp) store(gradient[v], Real(0));
    return;
  }
  const Real factor = at.record[kOthers];
  const Real scale = launch.incoming[at.utterance * launch.incoming_stride] * Real(launch.factor);
#pragma unroll 4
  for (int v = threadIdx.x % kWarp; v < classes; v += kWarp) {
    Real x = 0;
    if (v >= options.tokens) x = at.record[kDurations + (v - options.tokens)];
    else if (v == options.blank) x = at.record[kBlank];
    else if (v == at.label) x = at.record[kLabel];
    else if (factor != 0) x = factor * exp(widen(at.logits[v]) - peak);
    x = (x > clamp ? clamp : x < -clamp ? -clamp : x) * scale;
    store(gradient[v], fabs(x) < Real(sizeof(Real) == 4 ? 0x1p-120 : 0x1p-1000) ? Real(0) : x);
  }
}

extern "C" __global__ void __launch_bounds__(XB_THREADS) transducer_mask(const Launch launch) {
  if (row_of_warp() >= launch.rows) return;
  const unsigned long long key = key_of_cell(launch.seed, launch.cells[row_of_warp()]);
  Real* const row = static_cast<Real*>(launch.output) + row_of_warp() * launch.units;
  for (int unit = threadIdx.x % kWarp; unit < launch.units; unit += kWarp) {
    row[unit] = bits_of_unit(key, unsigned(unit)) >= launch.least ? Real(launch.factor) : 0;
  }
}
