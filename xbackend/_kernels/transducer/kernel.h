// What the transducer's bindings, which are compiled once, ask of each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "problem.cuh"

namespace xb::transducer {

// Cells of one utterance, evenly spaced. Their numbers are float32 or float64.
struct Run {
  const char* logits;
  char* records;
  const int32_t* labels;  // each cell's next one, or -1
  ptrdiff_t logits_stride, records_stride, label_stride;
  int count;

  template <class R>
  const R* row(int i) const {
    return reinterpret_cast<const R*>(logits + i * logits_stride);
  }
  template <class R>
  R* record(int i) const {
    return reinterpret_cast<R*>(records + i * records_stride);
  }
  int label(int i) const { return labels[i * label_stride]; }
};

struct LatticeKernel {
  size_t (*workspace_doubles)(const Options&, int frames, int labels);
  double (*run)(Options, int frames, int labels, void* records, double* workspace,
                bool wants_gradient);
};

struct Kernel {
  // `hidden` has a 0 for each token, and is left so.
  void (*reduce)(const Options&, Run, void* hidden);
  // The gradient's rows follow each other.
  void (*expand)(const Options&, Run, double scale, void* gradient);
  // Writes 0 for a unit whose bits are below `least`, and `kept` for the others.
  void (*mask)(uint64_t seed, int64_t cell, int32_t least, double kept, int units, void* row);
  LatticeKernel rnnt, tdt;
};

}  // namespace xb::transducer
