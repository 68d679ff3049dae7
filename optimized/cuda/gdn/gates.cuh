// From a chunk's g and beta to its Gates.
#pragma once

#include "optimized/cuda/gdn/job.cuh"

namespace seamcheck::optimized::cuda::gdn {

// Its exponential is already 0 in fp32. The floor keeps differences finite.
constexpr float kLowestGate = -128;

// One warp, two tokens to a lane. The chunk's tokens come after `skipped` idle ones, and the
// lane's two go to `place`.
template <class T>
__device__ __forceinline__ void sum_gates(const Job<T>& job, const Chunk& chunk, int32_t head,
                                          int skipped, int place, Gates& gates) {
  const int first = 2 * lane_index();
  double logs[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = first + i - skipped;
    const bool is_real = row >= 0 && row < chunk.rows();
    const float g = is_real ? *chunk.at<float>(job.g, row, head) : 0.0F;
    logs[i] = double{g < kLowestGate ? kLowestGate : g} * kLog2E;
    gates.beta[place + i] = is_real ? *chunk.at<float>(job.beta, row, head) : 0.0F;
  }
  const double through_pair = running_sum_over_lanes(logs[0] + logs[1]);
  const double total = __shfl_sync(kAllLanes, through_pair, kWarpSize - 1);
  const double before_pair = __shfl_up_sync(kAllLanes, through_pair, 1);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const double log = i == 1 ? through_pair : logs[0] + (first > 0 ? before_pair : 0.0);
    const auto high = static_cast<float>(log);
    gates.log_high[place + i] = high;
    gates.log_low[place + i] = static_cast<float>(log - high);
    gates.entry[place + i] = fast_exp2(high);
    gates.exit[place + i] = fast_exp2(static_cast<float>(total - log));
  }
}

}  // namespace seamcheck::optimized::cuda::gdn
