// Lets a C++ compiler build CUDA source for the CPU. runtime.cpp supplies the threads.
#pragma once
#include <math.h>
#include <stdio.h>

namespace shim {
struct Index { unsigned x, y, z; };
Index thread_index();
Index block_index();
Index block_size();
void barrier(int line);
unsigned long long shuffle(unsigned mask, unsigned long long value, int distance);
void fence();
unsigned long long atomic_add(void* address, unsigned long long value, int bytes);
}  // namespace shim

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads) __attribute__((used))
#define __shared__ static __attribute__((section("block_memory")))
#define threadIdx shim::thread_index()
#define blockIdx shim::block_index()
#define blockDim shim::block_size()
#define __threadfence() shim::fence()
#define __syncthreads() shim::barrier(__LINE__)

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  union { unsigned long long bits; T value; } both = {0};
  both.value = value;
  both.bits = shim::shuffle(mask, both.bits, distance);
  return both.value;
}

// There is none for floating point, whose sum would depend on the order of the threads.
template <class T>
T atomicAdd(T* address, T value) {
  static_assert(T(1) / 2 == 0, "integers only");
  return shim::atomic_add(address, value, sizeof(T));
}

inline float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short float_to_half(float x) {
  return __builtin_bit_cast(unsigned short, _Float16(x));
}
