// What a thread does with its two rows of scores, and the way out for their sums.
#pragma once

#include "optimized/cuda/attention/rows.cuh"
#include "optimized/cuda/common/hopper/tiles.cuh"

namespace seamcheck::optimized::cuda::hopper {

// Hides what the thread's rows do not see, in a result that starts at `first_column`.
template <int kCount>
__device__ __forceinline__ void hide(float (&scores)[kCount], const RowRange (&seen)[2],
                                     int32_t first_column) {
  const int32_t lane_column = first_column + lane_index() % 4 * 2;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const RowRange range = seen[slot_of(i)];
    const int column = i / 4 * 8 + i % 2;
    const bool hidden = (column < range.begin - lane_column) | (column >= range.end - lane_column);
    scores[i] = hidden ? -kInfinity : scores[i];
  }
}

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

// Stores one of the thread's rows, as T or fp32, if it is `wanted`. The whole warp calls.
template <class T, int kCount>
__device__ __forceinline__ void store_sums(const View& view, int64_t offset, bool wanted,
                                           const float (&sums)[kCount], int slot, Blend blend) {
  const auto fresh = [&](int eighth, int i) {
    return sums[eighth * 4 + slot * 2 + i] * blend.fresh;
  };
  if (view.dtype != DType::fp32) {
    auto* to = reinterpret_cast<uint4*>(static_cast<T*>(view.data) + offset) + lane_index() % 4;
#pragma unroll
    for (int first = 0; first < kCount / 4; first += 4) {
      uint32_t words[4];
#pragma unroll
      for (int w = 0; w < 4; ++w) words[w] = pack<T>(fresh(first + w, 0), fresh(first + w, 1));
      transpose_in_quads(words);
      if (wanted) to[first] = uint4{words[0], words[1], words[2], words[3]};
    }
  } else {
    auto* to = reinterpret_cast<float4*>(static_cast<float*>(view.data) + offset) + lane_quad();
    constexpr int kBatch = kCount < 64 ? kCount / 8 : 8;  // Loads in flight.
#pragma unroll
    for (int first = 0; first < kCount / 8; first += kBatch) {
      float4 held[kBatch] = {};
      if (wanted && blend.old != 0) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) held[i] = to[(first + i) * 4];
      }
      float4 own[kBatch];
      gather_quads(own, sums, slot, first, blend.fresh);
      if (!wanted) continue;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        to[(first + i) * 4] = {own[i].x + blend.old * held[i].x, own[i].y + blend.old * held[i].y,
                               own[i].z + blend.old * held[i].z, own[i].w + blend.old * held[i].w};
      }
    }
  }
}

}  // namespace seamcheck::optimized::cuda::hopper
