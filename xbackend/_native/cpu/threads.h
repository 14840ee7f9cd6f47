// Runs numbered tasks on several threads.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>

namespace xb {

struct Threads {
  int count;
  // The caller's framework keeps OpenMP workers, which spin for milliseconds after each of its
  // operations. Other threads would fight them for the cores, so the tasks go to those workers.
  bool shares_openmp;
};

// Handing work to a thread pays from about 30 microseconds each.
inline int workers_for(double nanoseconds, Threads threads) {
  return int(std::clamp(nanoseconds / 30000, 1.0, double(threads.count)));
}

// Call once, before any fork that matters.
void watch_for_forks();

// Calls task(index, worker) for each index below `count`. The last ones start last, so put the
// shortest there. No two running tasks have the same `worker`, which is below both `workers` and
// `count`. Tasks must not throw.
void run_tasks(Threads threads, int workers, size_t count,
               const std::function<void(size_t, int)>& task);

}  // namespace xb
