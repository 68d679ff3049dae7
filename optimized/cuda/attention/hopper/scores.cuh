// What a thread does with its two rows of scores, and how it stores their sums.
#pragma once

#include <numeric>

#include "optimized/cuda/attention/rows.cuh"
#include "optimized/cuda/attention/softcap.cuh"
#include "optimized/cuda/common/hopper/tiles.cuh"

namespace seamcheck::optimized::cuda::hopper {

// `visible` has a bit for each of the thread's columns.
template <int kCount>
__device__ __forceinline__ void hide_in_row(float (&scores)[kCount], int slot, uint32_t visible) {
  static_assert(kCount <= 64);
#pragma unroll
  for (int bit = 0; bit < kCount / 2; ++bit) {
    float& score = scores[bit / 2 * 4 + slot * 2 + bit % 2];
    score = (visible & 1U << bit) != 0 ? score : -kInfinity;
  }
}

// Hides what the thread's rows do not see, in a result that starts at `first_column`.
template <int kCount>
__device__ __forceinline__ void hide(float (&scores)[kCount], const RowRange (&seen)[2],
                                     int32_t first_column) {
  const int32_t lane_column = first_column + lane_index() % 4 * 2;
  // A bit for each of the thread's columns from `limit` on. One instruction turns seven into
  // predicates.
  const auto bits_from = [&](int32_t limit) {
    const uint32_t reach = max(limit - lane_column, 0);
    return __funnelshift_lc(0, ~0U, reach / 8 * 2 + min(reach % 8, 2U));
  };
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    hide_in_row(scores, slot, bits_from(seen[slot].begin) & ~bits_from(seen[slot].end));
  }
}

// The same where it is the columns that have ranges, of rows. Few registers are free, so the loop
// stays rolled. Absent columns take the first one's range.
template <int kCount>
__device__ __forceinline__ void hide_by_column(float (&scores)[kCount], const RowRange* seen,
                                               int32_t first_row, int32_t first_column) {
  uint32_t visible[2] = {};
#pragma unroll 2
  for (int bit = 0; bit < kCount / 2; ++bit) {
    const RowRange rows = seen[max(first_column + bit / 2 * 8 + lane_index() % 4 * 2 + bit % 2, 0)];
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int32_t row = first_row + row_in_group(slot);
      visible[slot] |= (row >= rows.begin && row < rows.end ? 1U : 0U) << bit;
    }
  }
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) hide_in_row(scores, slot, visible[slot]);
}

// A row's softmax, whose weights sum to total * 2^base, joined with an earlier result or a sink.
struct JoinedRow {
  Blend blend{0, 0};
  float lse;

  __device__ __forceinline__ JoinedRow(float base, float total, float earlier_lse)
      : lse(earlier_lse) {
    const float earlier = earlier_lse * kLog2E;
    const float top = fmaxf(base, earlier);
    const Blend weights{fast_exp2(base - top), fast_exp2(earlier - top)};
    const float sum = total * weights.fresh + weights.old;
    const float inverse = fast_reciprocal(sum);
    if (total == 0) return;
    blend = {weights.fresh * inverse, weights.old * inverse};
    lse = (top + log2f(sum)) * kLn2;
  }
};

// Neighbouring lanes trade pairs, so that each has four adjacent columns of every sixteen, from the
// `first` sixteen on. lane_quad() says which four.
template <int kQuads, int kCount>
__device__ __forceinline__ void gather_quads(float4 (&to)[kQuads], const float (&sums)[kCount],
                                             int slot, int first, float scale) {
  const bool odd = lane_index() % 2 != 0;
#pragma unroll
  for (int k = 0; k < kQuads; ++k) {
    float low[2], high[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float left = sums[(first + k) * 8 + slot * 2 + i] * scale;
      const float right = sums[(first + k) * 8 + 4 + slot * 2 + i] * scale;
      const float got = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
      low[i] = odd ? got : left;
      high[i] = odd ? right : got;
    }
    to[k] = {low[0], low[1], high[0], high[1]};
  }
}
__device__ __forceinline__ int lane_quad() { return lane_index() % 2 * 2 + lane_index() / 2 % 2; }

// Stores the first `columns` of one of the thread's rows, as T or fp32. The whole warp calls.
// `kLoads` bounds the old quads that are in flight, and so the registers that this takes.
template <class T, int kLoads = 8, int kCount>
__device__ __forceinline__ void store_sums(const View& view, int64_t offset, int columns,
                                           const float (&sums)[kCount], int slot, Blend blend) {
  const auto fresh = [&](int eighth, int i) {
    return eighth < kCount / 4 ? sums[eighth * 4 + slot * 2 + i] * blend.fresh : 0;
  };
  if (view.dtype != DType::fp32) {
    auto* to = reinterpret_cast<uint4*>(static_cast<T*>(view.data) + offset) + lane_index() % 4;
    const int reach = min(columns, kCount * 2) - lane_index() % 4 * 8;
#pragma unroll
    for (int first = 0; first < kCount / 4; first += 4) {
      uint32_t words[4];
#pragma unroll
      for (int w = 0; w < 4; ++w) words[w] = pack<T>(fresh(first + w, 0), fresh(first + w, 1));
      transpose_in_quads(words);
      if (first * 8 < reach) to[first] = uint4{words[0], words[1], words[2], words[3]};
    }
  } else {
    auto* to = reinterpret_cast<float4*>(static_cast<float*>(view.data) + offset) + lane_quad();
    const int reach = columns - lane_quad() * 4;
    constexpr int kBatch = std::gcd(kCount / 8, kLoads);
#pragma unroll
    for (int first = 0; first < kCount / 8; first += kBatch) {
      float4 held[kBatch] = {};
      if (blend.old != 0) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if ((first + i) * 16 < reach) held[i] = to[(first + i) * 4];
        }
      }
      float4 own[kBatch];
      gather_quads(own, sums, slot, first, blend.fresh);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if ((first + i) * 16 >= reach) continue;
        to[(first + i) * 4] = {own[i].x + blend.old * held[i].x, own[i].y + blend.old * held[i].y,
                               own[i].z + blend.old * held[i].z, own[i].w + blend.old * held[i].w};
      }
    }
  }
}

}  // namespace seamcheck::optimized::cuda::hopper
