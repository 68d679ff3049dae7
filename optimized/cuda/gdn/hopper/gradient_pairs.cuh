// The factors of pairs of tokens within a chunk: A lies below the diagonal, and B^T above it.
#pragma once

#include "optimized/cuda/gdn/hopper/gradient_memory.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

// The row of sum i less its column is thread_lead() - trail(i).
__device__ __forceinline__ int thread_lead() {
  const int thread = fresh_thread_index() % kGroupThreads;
  return thread / kWarpSize * 16 + thread % kWarpSize / 4 - thread % 4 * 2;
}
__device__ constexpr int trail(int i) { return i / 4 * 8 + i % 2 - slot_of(i) * 8; }

__device__ __forceinline__ void weigh_inner_pairs(Sums& pairs, const Factors& own, int warp) {
  const ByRow row_high(own.log_high), row_low(own.log_low);
  const ByRow row_reads(own.q_reads), row_writes(own.writes);
  const int lead = thread_lead();
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    float* block_pairs = pairs + 8 * block;
    if (block == warp) {
      const ByColumn<1> high(own.log_high, block), low(own.log_low, block);
      const ByColumn<1> reads(own.k_reads, block), writes(own.writes, block);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const bool is_above = e / 2 == 2 || (e / 2 != 1 && lead < trail(8 * block + e));
        const float log = (row_high[e] - high[e]) + (row_low[e] - low[e]);
        block_pairs[e] = block_pairs[e] *
                         (is_above ? row_writes[e] * reads[e] : row_reads[e] * writes[e]) *
                         fast_exp2(is_above ? -log : log);
      }
    } else {
      // Off the diagonal, a decay is split at an edge between the row and the column.
      const bool is_above = block == kBlocks - 1 || (block > 0 && block > warp);
      const int edge = 16 * block + (is_above ? 0 : 16);
      const ByColumn<1> by_column(is_above ? own.k_reads_at_edge + edge - 16
                                           : own.writes_at_next_edge + edge - 16);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float log = (row_high[e] - own.log_high[edge]) + (row_low[e] - own.log_low[edge]);
        const float by_row =
            (is_above ? row_writes[e] : row_reads[e]) * fast_exp2(is_above ? -log : log);
        block_pairs[e] = block_pairs[e] * by_row * by_column[e];
      }
    }
  }
}

}  // namespace seamcheck::optimized::cuda::gdn::fused
