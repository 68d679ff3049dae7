// From a step's scores to its weights. A thread has the scores of two rows for four whole blocks,
// so a block that a row did not choose is hidden by one choice of the exponent's offset.
#pragma once

#include "optimized/cuda/qsa/hopper/sparse_tile.cuh"

namespace seamcheck::optimized::cuda::hopper::sparse {

constexpr int kThreadBlocks = kStepKeys / kWarpRows;

// Where the score of a block's key lies among the thread's.
__device__ __forceinline__ constexpr int score_index(int block, int slot, int key) {
  return block * 8 + key / 2 * 4 + slot * 2 + key % 2;
}

// Calls body(block, slot) for each of the thread's blocks and rows.
template <class Body>
__device__ __forceinline__ void for_each_choice(Body body) {
#pragma unroll
  for (int i = 0; i < kThreadBlocks * 2; ++i) body(i / 2, i % 2);
}

struct Choices {
  bool chosen[kThreadBlocks][2];
};

// What the thread's two rows may see. Each lane passes the step's link at its place().
class RowMask {
 public:
  __device__ __forceinline__ RowMask(const Tile& tile, int group)
      : whole_blocks_((tile.queries.position(tile.first_query) + 1) / kSparseBlockKeys) {
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const QueryRow query = tile.own_query(group, slot);
      member_[slot] = query.present() ? 1U << (query.row - tile.first_query) : 0;
      position_[slot] = tile.queries.position(query.row);
    }
  }

  __device__ __forceinline__ static int place() { return lane_index() % kStepLinks; }

  __device__ __forceinline__ Choices choices(Link link) const {
    Choices result;
#pragma unroll
    for (int block = 0; block < kThreadBlocks; ++block) {
      const uint32_t members = __shfl_sync(kAllLanes, link.members, holder(block));
      result.chosen[block][0] = (members & member_[0]) != 0;
      result.chosen[block][1] = (members & member_[1]) != 0;
    }
    return result;
  }

  // A row's incomplete block counts as chosen, and has keys that come after the row.
  __device__ __forceinline__ void hide_future(Scores& scores, Link link) const {
    if (__all_sync(kAllLanes, link.item < whole_blocks_)) return;
    for_each_choice([&](int block, int slot) {
      const int32_t first_key = __shfl_sync(kAllLanes, link.item, holder(block)) * kSparseBlockKeys;
#pragma unroll
      for (int key = 0; key < kSparseBlockKeys; ++key) {
        float& score = scores[score_index(block, slot, key)];
        score = key > position_[slot] - first_key ? -kInfinity : score;
      }
    });
  }

 private:
  __device__ __forceinline__ static int holder(int block) {
    return block * kWarpLinks + lane_index() % 4;
  }

  int32_t whole_blocks_;  // For all of the tile's queries.
  uint32_t member_[2];
  int32_t position_[2];
};

// weight = 2^(score * scale_log2 - base) where chosen, and otherwise 0.
__device__ __forceinline__ void exponentiate(Scores& scores, const Choices& choices,
                                             float scale_log2, const float (&base)[2]) {
  for_each_choice([&](int block, int slot) {
    const float offset = choices.chosen[block][slot] ? -base[slot] : -kInfinity;
#pragma unroll
    for (int key = 0; key < kSparseBlockKeys; ++key) {
      float& score = scores[score_index(block, slot, key)];
      score = fast_exp2(fmaf(score, scale_log2, offset));
    }
  });
}

// The running softmax of the thread's two rows, in base 2. A row's base follows its maximum only
// once a score has passed it by kSlack, so that most steps need no other lane and rescale nothing.
struct SparseSoftmax {
  static constexpr float kSlack = 6;  // Weights up to 64 are safe in fp16.

  float base[2] = {};
  float limit[2] = {-kInfinity, -kInfinity};  // Until the row has seen a key.
  float total[2] = {};                        // Of this thread's columns alone.
  float shrink[2];  // What brings earlier sums to the latest base, if `moved`.
  bool moved;

  __device__ __forceinline__ void absorb(Scores& scores, const Choices& choices, float scale_log2) {
    float peak[2] = {-kInfinity, -kInfinity};
    for_each_choice([&](int block, int slot) {
      const auto at = [&](int key) { return scores[score_index(block, slot, key)]; };
      const float highest = fmaxf(fmaxf(at(0), at(1)), fmaxf(at(2), at(3)));
      if (choices.chosen[block][slot]) peak[slot] = fmaxf(peak[slot], highest);
    });
    moved = __any_sync(kAllLanes,
                       (peak[0] * scale_log2 > limit[0]) | (peak[1] * scale_log2 > limit[1]));
    if (moved) {
      follow(0, max_over_lanes<4>(peak[0]) * scale_log2);
      follow(1, max_over_lanes<4>(peak[1]) * scale_log2);
    }
    exponentiate(scores, choices, scale_log2, base);
#pragma unroll
    for (int i = 0; i < kStepKeys / 2; ++i) total[slot_of(i)] += scores[i];
  }

  __device__ __forceinline__ void rescale(RowSums& sums) const {
    if (!moved) return;
#pragma unroll
    for (int i = 0; i < kSparseDim / 2; ++i) sums[i] *= shrink[slot_of(i)];
  }

 private:
  __device__ __forceinline__ void follow(int slot, float peak) {
    const float old = limit[slot] == -kInfinity ? -kInfinity : base[slot];
    shrink[slot] = 1;
    if (peak <= old) return;
    shrink[slot] = fast_exp2(old - peak);
    total[slot] *= shrink[slot];
    base[slot] = peak;
    limit[slot] = peak + kSlack;
  }
};

}  // namespace seamcheck::optimized::cuda::hopper::sparse
