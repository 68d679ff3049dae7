// The work on single numbers by token, before and after the products of the gradients. A warp does
// it for a chunk and value head, two tokens to a lane.
#pragma once

#include "optimized/cuda/gdn/hopper/gradient_memory.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

template <class T>
__device__ __forceinline__ void find_factors(const Job<T>& job, const Span& span, int chunk,
                                             int32_t head, Factors& factors) {
  const Gates& gates = job.gates(span.first_chunk + chunk, head);
  const InverseNorms& norms = job.inverse_norms(span.first_chunk + chunk, span.key_head);
  bool finishes_dv = false;
#pragma unroll 1
  for (int token = lane_index(); token < kChunk; token += kWarpSize) {
    const int i = place_of(token);
    const float high = gates.log_high[i], low = gates.log_low[i];
    const float beta = gates.beta[i], entry = gates.entry[i], exit = gates.exit[i];
    const float q_reads = job.scale * (kFolds<T> ? norms.q[i] : 1.0F);
    const float inverse_k = kFolds<T> ? norms.k[i] : 1.0F;
    const float writes = beta * inverse_k * undo_gain<T>(gates, kForward);
    factors.log_high[i] = high;
    factors.log_low[i] = low;
    factors.q_reads[i] = q_reads;
    factors.k_reads[i] = -remaining_part<T>(beta) * undo_gain<T>(gates, kBackward) * inverse_k;
    factors.writes[i] = writes;
    factors.q_reads_at_entry[i] = q_reads * entry;
    factors.writes_at_exit[i] = writes * exit;
    finishes_dv |= !scan_applies<T>(beta) && token >= span.skipped_rows(chunk);
  }
  __syncwarp();
#pragma unroll 1
  for (int i = lane_index(); i < kChunk - 16; i += kWarpSize) {
    const int edge = i / 16 * 16 + 16;
    factors.writes_at_next_edge[i] = factors.writes[i] * fast_exp2(factors.log(edge, i));
    factors.k_reads_at_edge[i] = factors.k_reads[i + 16] * fast_exp2(factors.log(i + 16, edge));
  }
  finishes_dv = __any_sync(kAllLanes, finishes_dv);
  if (lane_index() != 0) return;
  const Gates& first = job.gates(span.first_chunk, head);
  const Gates& last = job.gates(span.first_chunk + span.chunks() - 1, head);
  factors.from_state = undo_gain<T>(first, kForward) * (chunk > 0 ? first.whole_decay() : 1.0F);
  factors.to_state =
      undo_gain<T>(last, kBackward) * (chunk + 1 < span.chunks() ? last.whole_decay() : 1.0F);
  factors.through = factors.from_state * gates.whole_decay() * factors.to_state;
  factors.finishes_dv = finishes_dv;
}

__device__ __forceinline__ float sum_of(const float4& parts) {
  return (parts.x + parts.y) + (parts.z + parts.w);
}

// done() is called once the Paths have been read.
template <class T, class Done>
__device__ __forceinline__ void store_gate_gradients(const Job<T>& job, const Span& span, int chunk,
                                                     int32_t head, const Factors& factors,
                                                     const Paths (&both)[kSpanChunks], Done done) {
  const Paths& paths = both[chunk];
  const Paths& other = both[1 - chunk];
  const bool has_other = span.chunks() > 1;
  // The lanes run backwards for `later`, so that it too is a running sum.
  const int first = 2 * lane_index();
  const int mirrored = kChunk - 2 - first;
  float earlier = (paths.through[lane_index()] + other.through[lane_index()]) * factors.through;
  if (has_other) earlier += sum_of(other.passing[lane_index()]);
  float net[2], leaving[2], d_beta[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const auto over_warps = [](const float(&by_warp)[kGroupWarps][kChunk], int token) {
      return sum_of({by_warp[0][token], by_warp[1][token], by_warp[2][token], by_warp[3][token]});
    };
    net[i] = sum_of(paths.ending[mirrored + i]) - over_warps(paths.starting, mirrored + i);
    leaving[i] = sum_of(paths.leaving[first + i]);
    d_beta[i] = paths.d_beta[first + i];
    const float across = over_warps(other.across, (chunk == 0 ? first : mirrored) + i);
    if (chunk > 0) net[i] += across;
    if (chunk == 0 && has_other) leaving[i] += across;
  }
  done();

  const auto before_lane = [](float value) {
    const float sum = __shfl_up_sync(kAllLanes, running_sum_over_lanes(value), 1);
    return lane_index() > 0 ? sum : 0.0F;
  };
  const float from_second = before_lane(net[0] + net[1]) + net[1];
  const float later[2] = {__shfl_xor_sync(kAllLanes, from_second + net[0], kWarpSize - 1),
                          __shfl_xor_sync(kAllLanes, from_second, kWarpSize - 1)};
  earlier = sum_over_lanes(earlier) + before_lane(leaving[0] + leaving[1]);
  const Gates& gates = job.gates(span.first_chunk + chunk, head);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (first + i >= span.skipped_rows(chunk)) {
      *span.at<float>(job.dg, chunk, first + i, head) = earlier + later[i];
      *span.at<float>(job.dbeta, chunk, first + i, head) =
          d_beta[i] * (undo_gain<T>(gates, kForward) * undo_gain<T>(gates, kBackward)) *
          fast_reciprocal(applied_part<T>(gates.beta[place_of(first) + i]));
    }
    earlier += leaving[i];
  }
}

}  // namespace seamcheck::optimized::cuda::gdn::fused
