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
      : whole_blocks_((tile.queries.piece.position(tile.queries.first) + 1) / kSparseBlockKeys) {
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const QueryRow query = tile.own_query(group, slot);
      member_[slot] = query.present() ? 1U << (query.row - tile.queries.first) : 0;
      position_[slot] = tile.queries.piece.position(query.row);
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

// The running softmax of the thread's two rows, in base 2. A step first tries the bases that it
// finds. Only if a weight comes out too large does the warp look for maxima, and try again.
struct SparseSoftmax {
  static constexpr float kLargestSum = 1024;  // Of a thread's weights in a row. Safe in fp16.

  float base[2] = {-kInfinity, -kInfinity};  // Until the row has seen a key.
  float total[2] = {};                       // Of this thread's columns alone.

  // Gives the step's weights, and keeps `sums` on their base.
  template <class T, bool kFirst>
  __device__ __forceinline__ void absorb(const Scores& scores, const Choices& choices,
                                         float scale_log2, Fragments& weights, RowSums& sums) {
    float added[2];
    const auto weigh = [&](const float(&bases)[2]) {
      Scores exact;
      memcpy(exact, scores, sizeof exact);
      exponentiate(exact, choices, scale_log2, bases);
      added[0] = exact[score_index(0, 0, 0)];
      added[1] = exact[score_index(0, 1, 0)];
#pragma unroll
      for (int i = 0; i < kStepKeys / 2; ++i) {
        if (i != score_index(0, slot_of(i), 0)) added[slot_of(i)] += exact[i];
      }
      round_to_fragments<T>(weights, exact);
    };
    if constexpr (!kFirst) weigh(base);
    // NaN must fail this test, since a row without a base may give that.
    if (kFirst || !__all_sync(kAllLanes, (added[0] <= kLargestSum) & (added[1] <= kLargestSum))) {
      float shrink[2];
      follow_maxima(scores, choices, scale_log2, shrink);
      weigh({finite(base[0]), finite(base[1])});
#pragma unroll
      for (int i = 0; i < kSparseDim / 2 && !kFirst; ++i) sums[i] *= shrink[slot_of(i)];
    }
    total[0] += added[0];
    total[1] += added[1];
  }

 private:
  __device__ __forceinline__ static float finite(float base) {
    return base == -kInfinity ? 0 : base;
  }

  __device__ __forceinline__ void follow_maxima(const Scores& scores, const Choices& choices,
                                                float scale_log2, float (&shrink)[2]) {
    float peak[2] = {-kInfinity, -kInfinity};
    for_each_choice([&](int block, int slot) {
      const auto at = [&](int key) { return scores[score_index(block, slot, key)]; };
      const float highest = fmaxf(fmaxf(at(0), at(1)), fmaxf(at(2), at(3)));
      if (choices.chosen[block][slot]) peak[slot] = fmaxf(peak[slot], highest);
    });
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const float old = base[slot];
      base[slot] = fmaxf(old, max_over_lanes<4>(peak[slot]) * scale_log2);
      shrink[slot] = fast_exp2(old - finite(base[slot]));
      total[slot] *= shrink[slot];
    }
  }
};

}  // namespace seamcheck::optimized::cuda::hopper::sparse
