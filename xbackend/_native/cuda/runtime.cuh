// What any CUDA kernel needs: the input's formats, strided arrays, and reductions over a block.
// XB_LOGIT names the format: Float16, BFloat16, float or double. No header of CUDA's is needed.
#pragma once
#include "scaled.h"

namespace xb {

constexpr int kWarp = 32;

struct Float16 { unsigned short bits; };
struct BFloat16 { unsigned short bits; };
using Single = Scalar<float>;

#ifdef __CUDACC__
__device__ inline float half_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

__device__ inline unsigned short float_to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

__device__ inline float widen(Float16 x) { return half_to_float(x.bits); }
__device__ inline float widen(BFloat16 x) { return Single::from_bits(int(unsigned(x.bits) << 16)); }
__device__ inline float widen(float x) { return x; }
__device__ inline double widen(double x) { return x; }

__device__ inline void store(Float16& out, float x) { out.bits = float_to_half(x); }
__device__ inline void store(float& out, float x) { out = x; }
__device__ inline void store(double& out, double x) { out = x; }
__device__ inline void store(BFloat16& out, float x) {
  const unsigned bits = unsigned(Single::bits(x));
  out.bits = x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;  // ties go to even
}

using Logit = XB_LOGIT;
using Real = decltype(widen(Logit()));

__device__ inline float infinity() { return Single::from_bits(0x7f800000); }
__device__ inline float not_a_number() { return Single::from_bits(0x7fc00000); }

template <class T>
struct Row {
  T* start;
  long long stride;
  __device__ T& operator[](long long index) const { return start[index * stride]; }
};

template <class T>
struct Strided {
  T* start;
  long long batch_stride, frame_stride, class_stride;
  __device__ Row<T> row(long long utterance, long long frame) const {
    return {start + utterance * batch_stride + frame * frame_stride, class_stride};
  }
};

template <class T, class Combine>
__device__ T over_warp(T value, Combine combine) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  }
  return value;
}

// Combines in an order that depends only on the block's size. Every thread gets the result.
template <class T, class Combine>
__device__ T over_block(T value, T (&warps)[kWarp], Combine combine) {
  value = over_warp(value, combine);
  if (blockDim.x == kWarp) return value;
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = warps[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, warps[warp]);
  return value;
}

template <class T>
__device__ T sum_over_block(T value, T (&warps)[kWarp]) {
  return over_block(value, warps, [](T a, T b) { return a + b; });
}

}  // namespace xb
