// The parts of dg, and how the warps that find them hand them on.
#pragma once

#include "optimized/cuda/gdn/hopper/tiles.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

// dg_t is the sum, over every path through the recurrence that crosses gate t, of what the path
// adds to the loss. These are the parts for a chunk and value head.
struct Paths {
  // The parts of a token's four threads, or of all threads: the other warps add them up.
  float4 ending[kChunk];      // At token i. With `starting`, those that end less those that start.
  float4 leaving[kChunk];     // From token j to beyond the chunk.
  float4 passing[kWarpSize];  // Between this chunk and the state on the other one's far side.
  float through[kWarpSize];   // One slice of the sum of S * dS.

  // By warp and token.
  float starting[kGroupWarps][kChunk];  // Within the chunk.
  float across[kGroupWarps][kChunk];    // Between the chunks, by the other one's token.

  float d_beta[kChunk];
};

using RowSums = float[2];  // For the thread's two rows.

__device__ __forceinline__ void note(float4 (&by_token)[kChunk], const RowSums& parts) {
  const int thread = fresh_thread_index() % kGroupThreads;
  float* first = &by_token[0].x + thread / kWarpSize * kWarpSize + thread;
  first[0] = parts[0];
  first[kWarpSize] = parts[1];
}
__device__ __forceinline__ void note(float4 (&by_thread)[kWarpSize], float part) {
  (&by_thread[0].x)[fresh_thread_index() % kGroupThreads] = part;
}

// From the thread's sums of its columns to the warp's. Lane l gets columns 2 l and 2 l + 1.
__device__ __forceinline__ void note_columns(float (&by_warp)[kGroupWarps][kChunk],
                                             float (&sums)[kChunk / 4]) {
  const int thread = fresh_thread_index() % kGroupThreads;
#pragma unroll
  for (int round = 0; round < 3; ++round) {
    const int half = 8 >> round;
    const bool upper = (thread & 2 * half) != 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i >= half) continue;
      const float given = upper ? sums[i] : sums[i + half];
      sums[i] = (upper ? sums[i + half] : sums[i]) + __shfl_xor_sync(kAllLanes, given, 2 * half);
    }
  }
  reinterpret_cast<float2*>(by_warp)[thread] = {sums[0], sums[1]};
}

}  // namespace seamcheck::optimized::cuda::gdn::fused
