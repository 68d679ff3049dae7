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

}  // namespace seamcheck::optimized::cuda
