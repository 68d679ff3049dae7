// The 16-bit types, their conversions, and reductions within a warp.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "optimized/cuda/common/ptx.cuh"
#include "optimized/view.hpp"

namespace seamcheck::optimized::cuda {

using bf16 = __nv_bfloat16;
using fp16 = __half;

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFFU;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.4426950408889634F;
constexpr float kLn2 = 0.6931471805599453F;

template <class A, class B>
SEAMCHECK_HOST_DEVICE constexpr A ceil_div(A count, B unit) {
  return static_cast<A>((count + unit - 1) / unit);
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }

__device__ __forceinline__ float to_float(bf16 value) { return __bfloat162float(value); }
__device__ __forceinline__ float to_float(fp16 value) { return __half2float(value); }
__device__ __forceinline__ float to_float(float value) { return value; }

template <class T>
__device__ __forceinline__ T from_float(float value) {
  if constexpr (std::is_same_v<T, bf16>) {
    return __float2bfloat16_rn(value);
  } else if constexpr (std::is_same_v<T, fp16>) {
    return __float2half_rn(value);
  } else {
    return value;
  }
}

template <class To, class From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// Two neighbouring elements in one register.
template <class T>
__device__ __forceinline__ uint32_t pack(float first, float second) {
  if constexpr (std::is_same_v<T, bf16>) {
    return bits_as<uint32_t>(__floats2bfloat162_rn(first, second));
  } else {
    return bits_as<uint32_t>(__floats2half2_rn(first, second));
  }
}
template <class T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {bits_as<float>(pair << 16), bits_as<float>(pair & 0xFFFF0000U)};
  } else {
    return __half22float2(bits_as<__half2>(pair));
  }
}

// Eight neighbouring elements, aligned to 16 bytes.
template <class T>
__device__ __forceinline__ void load_8(float (&to)[8], const T* from) {
  const uint4 bits = *reinterpret_cast<const uint4*>(from);
  const uint32_t pairs[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack<T>(pairs[i]);
    to[2 * i] = pair.x;
    to[2 * i + 1] = pair.y;
  }
}
template <class T>
__device__ __forceinline__ void store_8(T* to, const float (&from)[8]) {
  *reinterpret_cast<uint4*>(to) = uint4{pack<T>(from[0], from[1]), pack<T>(from[2], from[3]),
                                        pack<T>(from[4], from[5]), pack<T>(from[6], from[7])};
}

// Over each aligned group of `kLanes` lanes; all of them get the result. The whole warp calls.
template <int kLanes = kWarpSize, class Value>
__device__ __forceinline__ Value sum_over_lanes(Value value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}
template <int kLanes = kWarpSize>
__device__ __forceinline__ float max_over_lanes(float value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// The sum over this lane and those before it. The whole warp calls.
template <class Value>
__device__ __forceinline__ Value running_sum_over_lanes(Value value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const Value earlier = __shfl_up_sync(kAllLanes, value, step);
    if (lane_index() >= step) value += earlier;
  }
  return value;
}

}  // namespace seamcheck::optimized::cuda
