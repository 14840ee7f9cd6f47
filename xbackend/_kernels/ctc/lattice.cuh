// One block's walk through an utterance's lattice, in either direction and either kind of number.
// The recursion is that of lattice.h. Walking the reversed frames and labels gives beta, and
//
//   posterior[t][s] = alpha[t][s] * beta[t][s] / P, where only alpha includes frame t's probability
#pragma once
#include "numbers.cuh"

namespace xb {

struct Target {
  const int* labels;
  int length, frames;

  // A frame's row of cells has a column for each label, and then these two.
  __device__ int blank_column() const { return length; }
  __device__ int edge_column() const { return length + 1; }
  __device__ long long cell(int frame, int column) const {
    return frame * (length + 2LL) + column;
  }
  __device__ long long table_size() const { return cell(frames, 0); }
};

template <class Number, int kThreads>
struct Neighbours {
  Number labels[2][kThreads];  // frames alternate, so that one barrier a frame is enough
  Number total;
};

// Returns the summed probability of all alignments, in every thread.
//
// A thread keeps one label's state, and that of the blank before it, in registers. A target that
// is longer than the block is walked in strips. Thread 0 holds no label of its own: it replays the
// last label of the strip before from the edge column, which must be zero at first.
//
// `cells.first(column)` is a cursor that `cells.advance` moves through the frames. At a cursor,
// `read` gives the probability, `hand_over` writes the edge, and `record` is told a label's state
// before and after the frame's own probability; `record_blank` is told the same of the blank that
// the walk meets before that label. Reads run kAhead frames early to hide their delay.
template <int kAhead, class Number, int kThreads, class Cells>
__device__ __forceinline__ Number walk(const Target target, const bool reversed, const Cells cells,
                                       Neighbours<Number, kThreads>& neighbours) {
  static_assert(kAhead % 2 == 0, "a step's place in its group must have its parity");
  const int thread = threadIdx.x, strip = blockDim.x - 1, frames = target.frames;
  const bool replays = thread == 0;
  const int neighbour = replays ? 0 : thread - 1;

  for (int first = 0; first <= target.length; first += strip) {
    const int slot = first + thread - 1;
    const bool has_label = !replays && slot < target.length;
    int column = replays ? target.edge_column() : target.blank_column();
    if (has_label) column = reversed ? target.length - 1 - slot : slot;
    const bool repeats = has_label && slot > 0 &&
                         target.labels[column] == target.labels[reversed ? column + 1 : column - 1];
    Number label = slot < 0 ? Number::one() : Number::zero(), blank = Number::zero();

    auto here = cells.first(column), edge = cells.first(target.edge_column());
    auto label_ahead = here, blank_ahead = cells.first(target.blank_column());
    Number next_label[kAhead] = {}, next_blank[kAhead] = {};
    const auto fetch = [&](int start) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (start + i < frames) {
          next_label[i] = cells.read(label_ahead), next_blank[i] = cells.read(blank_ahead);
        }
        cells.advance(label_ahead), cells.advance(blank_ahead);
      }
    };
    fetch(0);

    for (int start = 0; start < frames; start += kAhead) {
      Number p_label[kAhead], p_blank[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) p_label[i] = next_label[i], p_blank[i] = next_blank[i];
      fetch(start + kAhead);
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (start + i >= frames) break;
        neighbours.labels[i % 2][thread] = label;
        __syncthreads();
        const Number arriving = neighbours.labels[i % 2][neighbour].template plus<1>(blank);
        const Number before = label.template plus<2>(repeats ? blank : arriving);
        blank = arriving.times(p_blank[i]);
        label = replays ? p_label[i] : before.times(p_label[i]);
        if (has_label) cells.record(here, before, label);
        if (!replays && slot <= target.length) cells.record_blank(here, arriving, blank);
        if (has_label && thread == strip) cells.hand_over(edge, label);
        cells.advance(here), cells.advance(edge);
      }
    }

    neighbours.labels[frames % 2][thread] = label;
    __syncthreads();
    if (slot == target.length) {
      neighbours.total = neighbours.labels[frames % 2][neighbour].template plus<1>(blank).normal();
    }
    __syncthreads();
  }
  return neighbours.total;
}

}  // namespace xb
