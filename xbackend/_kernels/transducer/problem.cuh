// What the transducer's kernels know of each other, on the CPU and on a GPU. It includes nothing.
//
// A cell is a frame t and a count u of labels so far. It has a row of logits, and a record of
// kDurations numbers and one more for each duration. The loss is three steps:
//
//   reduce:   a row to its record: the logits of the cell's arcs, and the softmax of the others
//   lattice:  an utterance's records to its loss, and each record to its cell's gradient
//   expand:   a row and its record to the row's gradient
//
// Only the first and the last read rows, so the rows need not all exist at once.
#pragma once

namespace xb::transducer {

enum Field {
  // The largest logit of the tokens that are neither the blank nor the next label. It is +inf in
  // a cell that has no row yet, and after the lattice in one whose gradient is 0.
  kPeak,
  // The sum of their exp(logit - peak). After the lattice, their gradient is that term times this.
  kOthers,
  // Logits, and after the lattice gradients. With no next label, its logit is -inf.
  kBlank,
  kLabel,
  kDurations,
};

constexpr int kMostDurations = 16, kLongestDuration = 1000;

// `TransducerProblem.fields` in problem.py packs this, and every field has 8 bytes.
struct Options {
  long long batch, padded_frames, padded_states;  // B, T and U + 1
  long long tokens, blank, normalize;
  double sigma, fastemit, delay_penalty, clamp;
  long long duration_count, durations[kMostDurations];
};

}  // namespace xb::transducer
