// A batch of utterances' frames, with the kernels and the threads for it.
#pragma once

#include <vector>

#include "_native/cpu/threads.h"
#include "kernel.h"

namespace xb {

struct Batch {
  std::vector<Utterance> utterances;
  const Kernels* kernels;
  size_t number_bytes;
  Threads threads;
  size_t memory_limit;
};

}  // namespace xb
