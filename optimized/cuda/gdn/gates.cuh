// From a chunk's g to its Gates.
#pragma once

#include "optimized/cuda/gdn/job.cuh"

namespace seamcheck::optimized::cuda::gdn {

// Its exponential is already 0 in fp32. The floor keeps differences finite.
constexpr float kLowestGate = -128;

// One warp, two tokens to a lane, which go to `place`. It fills all but beta and the gains.
__device__ __forceinline__ void sum_gates(const float (&g)[2], int place, Gates& gates) {
  double logs[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) logs[i] = double{g[i] < kLowestGate ? kLowestGate : g[i]} * kLog2E;
  const double through_pair = running_sum_over_lanes(logs[0] + logs[1]);
  const double total = __shfl_sync(kAllLanes, through_pair, kWarpSize - 1);
  const double before_pair = __shfl_up_sync(kAllLanes, through_pair, 1);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const double log = i == 1 ? through_pair : logs[0] + (lane_index() > 0 ? before_pair : 0.0);
    const auto high = static_cast<float>(log);
    gates.log_high[place + i] = high;
    gates.log_low[place + i] = static_cast<float>(log - high);
    gates.entry[place + i] = fast_exp2(high);
    gates.exit[place + i] = fast_exp2(static_cast<float>(total - log));
  }
}

}  // namespace seamcheck::optimized::cuda::gdn
