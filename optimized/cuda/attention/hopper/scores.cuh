// What a thread does with its two rows of scores, and the way out for their sums.
#pragma once

#include "seamcheck/optimized/cuda/attention/rows.cuh"
#include "seamcheck/optimized/cuda/common/hopper/tiles.cuh"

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

// The running maximum and sum of the thread's two rows, in base 2.
struct Softmax {
  float top[2] = {-kInfinity, -kInfinity};
  float total[2] = {};  // Of this thread's columns alone.
  float shrink[2];      // What brings earlier sums to the latest maximum.

  // Turns scores into weights.
  template <int kCount>
  __device__ __forceinline__ void absorb(float (&scores)[kCount], float scale_log2) {
    float base[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 0; i < kCount; ++i) base[slot_of(i)] = fmaxf(base[slot_of(i)], scores[i]);
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const float highest = fmaxf(top[slot], max_over_lanes<4>(base[slot]) * scale_log2);
      base[slot] = highest == -kInfinity ? 0 : highest;
      shrink[slot] = fast_exp2(top[slot] - base[slot]);
      top[slot] = highest;
      total[slot] *= shrink[slot];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale_log2, -base[slot_of(i)]));
      total[slot_of(i)] += scores[i];
    }
  }

  template <int kCount>
  __device__ __forceinline__ void rescale(float (&sums)[kCount]) const {
    if (__all_sync(kAllLanes, shrink[0] == 1 && shrink[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= shrink[slot_of(i)];
  }
};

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
  } else if (wanted) {
    auto* to =
        reinterpret_cast<float2*>(static_cast<float*>(view.data) + offset) + lane_index() % 4;
    constexpr int kBatch = 8;  // Loads in flight.
#pragma unroll
    for (int first = 0; first < kCount / 4; first += kBatch) {
      float2 held[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        held[i] = blend.old != 0 ? to[(first + i) * 4] : float2{0, 0};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        to[(first + i) * 4] = float2{fresh(first + i, 0) + blend.old * held[i].x,
                                     fresh(first + i, 1) + blend.old * held[i].y};
      }
    }
  }
}

}  // namespace seamcheck::optimized::cuda::hopper
