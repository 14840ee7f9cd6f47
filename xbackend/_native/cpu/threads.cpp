#include "threads.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace xb {
namespace {

// Subnormal numbers are slow, and a framework may have changed how one thread treats them.
class FixedFloatMode {
#if defined(__x86_64__)
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
  static constexpr uint64_t kFlushAndRoundToNearest = 0x9FC0;
#elif defined(__aarch64__)
  static uint64_t get() {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
  static constexpr uint64_t kFlushAndRoundToNearest = 1 << 24;
#else
  static uint64_t get() { return 0; }
  static void set(uint64_t) {}
  static constexpr uint64_t kFlushAndRoundToNearest = 0;
#endif
  const uint64_t before_ = get();

 public:
  FixedFloatMode() { set(kFlushAndRoundToNearest); }
  ~FixedFloatMode() { set(before_); }
};

// Neighbouring tasks write neighbouring memory, which two cores would pass back and forth. So each
// worker starts on a block of its own, and then helps with the others. The last few tasks are in no
// one's block, so that they still come last and even out the workers.
class TaskQueue {
 public:
  const int workers;

  TaskQueue(const std::function<void(size_t, int)>& task, size_t count, int workers)
      : workers(workers), task_(task), blocks_(workers + 1) {
    const size_t in_blocks = count - std::min(count, size_t(3) * workers);
    for (int b = 0; b <= workers; ++b) {
      blocks_[b].next = in_blocks * b / workers;
      blocks_[b].end = b < workers ? in_blocks * (b + 1) / workers : count;
    }
  }

  void work() {
    const int worker = next_worker_++;
    if (worker >= workers) return;
    const FixedFloatMode mode;
    for (int turn = 0; turn <= workers; ++turn) {
      Block& block = blocks_[turn < workers ? (worker + turn) % workers : workers];
      for (size_t index; block.next < block.end && (index = block.next++) < block.end;) {
        task_(index, worker);
      }
    }
  }

 private:
  struct alignas(64) Block {
    std::atomic<size_t> next;
    size_t end;
  };

  const std::function<void(size_t, int)>& task_;
  std::vector<Block> blocks_;
  std::atomic<int> next_worker_{0};
};

// Waking a sleeping thread takes about as long as a small batch does. The wait is long enough for
// Chainer's own Python between two calls, and it yields the core to any other work.
template <class Ready>
void spin_briefly(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
  while (!ready() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

// The caller works too, and waits only for helpers that have joined, so a late one costs nothing.
class Pool {
 public:
  void run(TaskQueue& queue) {
    const std::unique_lock<std::mutex> turn(turn_, std::try_to_lock);
    if (!turn) return queue.work();  // another caller has the helpers, and with them the cores
    start_helpers(queue.workers - 1);
    keep_helpers_off_this_core();
    std::unique_lock<std::mutex> lock(mutex_);
    queue_ = &queue;
    vacancies_ = queue.workers - 1;
    lock.unlock();
    for (int helper = 1; helper < queue.workers; ++helper) posted_.notify_one();
    queue.work();
    lock.lock();
    vacancies_ = 0;
    lock.unlock();
    spin_briefly([&] { return busy_ == 0; });
    lock.lock();
    finished_.wait(lock, [&] { return busy_ == 0; });
  }

 private:
  void start_helpers(int helpers) {
    try {
      while (int(helpers_.size()) < helpers) helpers_.emplace_back([this] { serve(); });
    } catch (const std::exception&) {
      // At the system's limit on threads, those that exist do all the tasks.
    }
  }

#ifdef __linux__
  // Linux tends to wake a thread on its waker's core, and takes milliseconds to move it away.
  void keep_helpers_off_this_core() {
    cpu_set_t cores;
    const int own = sched_getcpu();
    if (own < 0 || sched_getaffinity(0, sizeof cores, &cores)) return;
    if (CPU_COUNT(&cores) > 1) CPU_CLR(own, &cores);
    if (placed_ == helpers_.size() && CPU_EQUAL(&cores, &cores_)) return;
    for (std::thread& helper : helpers_) {
      pthread_setaffinity_np(helper.native_handle(), sizeof cores, &cores);
    }
    cores_ = cores;
    placed_ = helpers_.size();
  }

  cpu_set_t cores_ = {};
  size_t placed_ = 0;
#else
  void keep_helpers_off_this_core() {}
#endif

  void serve() {
    for (;;) {
      spin_briefly([&] { return vacancies_ > 0; });
      std::unique_lock<std::mutex> lock(mutex_);
      posted_.wait(lock, [&] { return vacancies_ > 0; });
      --vacancies_;
      ++busy_;
      TaskQueue& queue = *queue_;
      lock.unlock();
      queue.work();
      lock.lock();
      if (--busy_ == 0) finished_.notify_one();
    }
  }

  std::mutex turn_, mutex_;
  std::condition_variable posted_, finished_;
  TaskQueue* queue_ = nullptr;
  std::atomic<int> vacancies_{0}, busy_{0};
  std::vector<std::thread> helpers_;
};

// Never destroyed: its threads outlive the interpreter, and after a fork its locks may be held.
Pool* pool = new Pool;

// GNU OpenMP hangs in the child of a fork, waiting for threads that only the parent has.
bool forked = false;

bool forked_before_loading() {
  char line[1024] = "";
  if (FILE* file = std::fopen("/proc/self/stat", "r")) {
    if (!std::fgets(line, sizeof line, file)) line[0] = 0;
    std::fclose(file);
  }
  const char* const after_name = std::strrchr(line, ')');
  constexpr unsigned kForkedWithoutExec = 0x40;
  unsigned flags;
  if (!after_name || std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) != 1)
    return true;
  return flags & kForkedWithoutExec;
}

using OpenMpParallel = void (*)(void (*)(void*), void*, unsigned, unsigned);

OpenMpParallel loaded_openmp() {
  static std::atomic<void*> entry{nullptr};
  if (!entry) entry = dlsym(RTLD_DEFAULT, "GOMP_parallel");
  return reinterpret_cast<OpenMpParallel>(entry.load());
}

}  // namespace

void watch_for_forks() {
  forked = forked_before_loading();
  pthread_atfork(nullptr, nullptr, [] {
    forked = true;
    pool = new Pool;
  });
}

void run_tasks(Threads threads, int workers, size_t count,
               const std::function<void(size_t, int)>& task) {
  if (workers <= 1 || count <= 1) {
    const FixedFloatMode mode;
    for (size_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  TaskQueue queue(task, count, int(std::min<size_t>(workers, count)));
  if (const auto parallel = threads.shares_openmp && !forked ? loaded_openmp() : nullptr) {
    // All threads are asked for, since OpenMP ends those that a smaller request leaves out.
    return parallel([](void* q) { static_cast<TaskQueue*>(q)->work(); }, &queue, threads.count, 0);
  }
  pool->run(queue);
}

}  // namespace xb
