#pragma once

#include <cstdint>

#include "optimized/cuda/common/numbers.cuh"

namespace seamcheck::optimized::cuda {

struct BlockSum {
  int32_t before = 0;  // Over the threads before this one.
  int32_t total = 0;
};

// The whole block calls. `scratch` has a place for each warp, and is free again after the caller's
// next barrier.
template <int kThreads>
__device__ __forceinline__ BlockSum sum_over_block(int32_t value, int32_t* scratch) {
  const int32_t running = running_sum_over_lanes(value);
  if (lane_index() == kWarpSize - 1) scratch[warp_index()] = running;
  __syncthreads();
  BlockSum sum{running - value, 0};
#pragma unroll
  for (int warp = 0; warp < kThreads / kWarpSize; ++warp) {
    if (warp < warp_index()) sum.before += scratch[warp];
    sum.total += scratch[warp];
  }
  return sum;
}

// The whole block calls, and gets the same sum, in a fixed order. It uses the start of shared
// memory, with a double for each warp.
template <int kThreads>
__device__ __forceinline__ double total_over_block(double value) {
  auto* scratch = reinterpret_cast<double*>(shared_memory());
  value = sum_over_lanes(value);
  if (lane_index() == 0) scratch[warp_index()] = value;
  __syncthreads();
  value = lane_index() < kThreads / kWarpSize ? scratch[lane_index()] : 0;
  __syncthreads();
  return sum_over_lanes(value);
}

}  // namespace seamcheck::optimized::cuda
