// What the warpgroups of gradients.cu share, and how dg comes from their sums.
#pragma once

#include "optimized/cuda/gdn/hopper/tiles.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

constexpr int kSides = 2;  // The warpgroups that compute.
constexpr int kSideWarps = kSides * kGroupWarps;
constexpr int kHelperWarps = kGroupWarps - 1;  // Beside the warp that loads.
constexpr int kWorkThreads = (kSideWarps + kHelperWarps) * kWarpSize;

// dg_t is the sum, over every path through the recurrence that crosses gate t, of what the path
// adds to the loss. These are the parts for one chunk and value head.
struct alignas(8) Paths {
  float ending[kSides][kChunk];                 // At token i, from S or an earlier token.
  float starting[kSides][kGroupWarps][kChunk];  // At token j, for the later tokens of a warp.
  float to_end[kSides][kChunk];                 // From token j to the next S.
  float through[kHelperWarps];                  // From S to the next S.
  float d_beta[kChunk];
};

// A block's work for one iteration. A chunk without rows ends it.
struct Assignment {
  Chunk chunk;
  int32_t key_head;
};

struct GradientMemory {
  static constexpr int kStages = 3;

  // A slice of one value head.
  struct Values {
    KeyTile states[2];       // S^T and dS^T, by Direction.
    SliceTile left[kSides];  // dO and w.
    SliceTile r;
  };

  Values values[kStages];
  KeyTile keys[kSides];     // Q and K.
  SliceTile pairs[kSides];  // The gradients of Q K^T and K K^T.
  Gates gates[kStages];
  Assignment assignment;
  Paths paths[2];  // The heads take turns.
  float peaks[kSideWarps];

  Handover<kStages> values_ready;  // With `gates`.
  Handover<1> keys_ready;          // With `assignment`.
};

// Then the head's Paths are whole.
__device__ __forceinline__ void sync_after_head() { named_barrier_sync(2, kWorkThreads); }

template <class T>
__device__ __forceinline__ float undo_gain(const Gates& gates, Direction direction) {
  return inverse_of_gain(gates.gain<T>(direction));
}

// One warp, two tokens to a lane.
template <class T>
__device__ __forceinline__ void store_gate_gradients(const Job<T>& job, const Chunk& chunk,
                                                     int32_t head, const Paths& paths) {
  // The lanes run backwards for `later`, so that it too is a running sum.
  const int first = 2 * lane_index();
  const int mirrored = kChunk - 2 - first;
  float net[2] = {}, to_end[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kSides; ++i) {
    const int side = i / 2;
    net[i % 2] += paths.ending[side][mirrored + i % 2];
    to_end[i % 2] += paths.to_end[side][first + i % 2];
#pragma unroll
    for (const auto& starting : paths.starting[side]) net[i % 2] -= starting[mirrored + i % 2];
  }
  const auto before_lane = [](float value) {
    const float sum = __shfl_up_sync(kAllLanes, running_sum_over_lanes(value), 1);
    return lane_index() > 0 ? sum : 0.0F;
  };
  const float from_second = before_lane(net[0] + net[1]) + net[1];
  const float later[2] = {__shfl_xor_sync(kAllLanes, from_second + net[0], kWarpSize - 1),
                          __shfl_xor_sync(kAllLanes, from_second, kWarpSize - 1)};
  float earlier = before_lane(to_end[0] + to_end[1]);
#pragma unroll
  for (const float part : paths.through) earlier += part;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = first + i - skipped_rows(chunk);
    if (row >= 0) {
      *chunk.at<float>(job.dg, row, head) = earlier + later[i];
      *chunk.at<float>(job.dbeta, row, head) = paths.d_beta[first + i];
    }
    earlier += to_end[i];
  }
}

}  // namespace seamcheck::optimized::cuda::gdn::fused
