// An online softmax that seldom looks for a maximum. Any base will do for the exponentials as long
// as they stay in range, so a step tries the old one, and is redone only if its weights grow large.
#pragma once

#include "optimized/cuda/attention/hopper/scores.cuh"

namespace seamcheck::optimized::cuda::hopper {

// For the thread's two rows, in base 2. What a row gets does not depend on the warp's other rows.
class LazySoftmax {
 public:
  // A score that the row has seen, near enough to the highest. It is -inf until there is one.
  __device__ __forceinline__ float base(int slot) const { return base_[slot]; }
  // The whole warp calls.
  __device__ __forceinline__ float total(int slot) const { return sum_over_lanes<4>(total_[slot]); }

  // Finds the first step's weights, from each row's highest score.
  template <class T, int kCount>
  __device__ __forceinline__ void weigh_first(uint32_t (&weights)[kCount / 8][4],
                                              const float (&scores)[kCount], float scale_log2) {
    for (int slot = 0; slot < 2; ++slot) base_[slot] = highest(scores, slot) * scale_log2;
    note_blind_rows();
    collect<T>(weights, total_, [&](int i) { return weight(scores, i, scale_log2); });
  }

  // Finds a later step's weights. The last step's product uses `weights` and `sums` until
  // finish_sum() returns, and kEarly exponentials are taken before that. If a base moves, `sums`
  // are brought to it.
  template <class T, int kEarly, int kCount, int kSums, class FinishSum>
  __device__ __forceinline__ void weigh(uint32_t (&weights)[kCount / 8][4],
                                        const float (&scores)[kCount], float scale_log2,
                                        float (&sums)[kSums], FinishSum finish_sum) {
    if (any_blind_) find_bases(scores, scale_log2);
    float early[kEarly + 1];
#pragma unroll
    for (int i = 0; i < kEarly; ++i) {
      early[i] = weight(scores, i, scale_log2);
      asm volatile("" : "+f"(early[i])::"memory");
    }
    finish_sum();
    float added[2];
    collect<T>(weights, added,
               [&](int i) { return i < kEarly ? early[i] : weight(scores, i, scale_log2); });
    const bool moving[2] = {added[0] > kLargestSum<T>, added[1] > kLargestSum<T>};
    if (__builtin_expect(__any_sync(kAllLanes, moving[0] | moving[1]), false)) {
      move_bases(moving, scores, scale_log2, sums);
      collect<T>(weights, added, [&](int i) { return weight(scores, i, scale_log2); });
    }
    for (int slot = 0; slot < 2; ++slot) total_[slot] += added[slot];
  }

 private:
  // Of one thread's weights in a step. It also bounds each of them, which fp16 must hold. bf16 has
  // the range of fp32, and leaves most of that to the values.
  template <class T>
  static constexpr float kLargestSum = std::is_same_v<T, fp16> ? 0x1p15F : 0x1p24F;

  template <int kCount>
  __device__ __forceinline__ float weight(const float (&scores)[kCount], int i,
                                          float scale_log2) const {
    return fast_exp2(fmaf(scores[i], scale_log2, -finite(base_[slot_of(i)])));
  }

  // Rounds and adds up each weight_of(i).
  template <class T, int kFragments, class WeightOf>
  __device__ __forceinline__ static void collect(uint32_t (&weights)[kFragments][4],
                                                 float (&added)[2], WeightOf weight_of) {
#pragma unroll
    for (int i = 0; i < kFragments * 8; i += 2) {
      const float first = weight_of(i);
      const float second = weight_of(i + 1);
      weights[i / 8][i / 2 % 4] = pack<T>(first, second);
      added[slot_of(i)] = i < 4 ? first + second : added[slot_of(i)] + (first + second);
    }
  }

  // For the rows that have none. Their sums are zero, and so need no scaling.
  template <int kCount>
  __device__ __forceinline__ void find_bases(const float (&scores)[kCount], float scale_log2) {
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const float top = highest(scores, slot) * scale_log2;
      if (base_[slot] == -kInfinity) base_[slot] = fmaxf(base_[slot], top);
    }
    note_blind_rows();
  }

  // A row moves to its highest score if any of its four lanes asks.
  template <int kCount, int kSums>
  __device__ __forceinline__ void move_bases(const bool (&moving)[2], const float (&scores)[kCount],
                                             float scale_log2, float (&sums)[kSums]) {
    float shrink[2];
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const bool asked = (__ballot_sync(kAllLanes, moving[slot]) >> lane_index() / 4 * 4) % 16 != 0;
      const float top = highest(scores, slot) * scale_log2;
      const float base = asked ? fmaxf(base_[slot], top) : base_[slot];
      shrink[slot] = fast_exp2(base_[slot] - finite(base));
      base_[slot] = base;
      total_[slot] *= shrink[slot];
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] *= shrink[slot_of(i)];
  }

  template <int kCount>
  __device__ __forceinline__ static float highest(const float (&scores)[kCount], int slot) {
    float even = scores[slot * 2], odd = scores[slot * 2 + 1];
#pragma unroll
    for (int i = 4 + slot * 2; i < kCount; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    return max_over_lanes<4>(fmaxf(even, odd));
  }

  __device__ __forceinline__ void note_blind_rows() {
    any_blind_ = __any_sync(kAllLanes, fminf(base_[0], base_[1]) == -kInfinity);
  }

  __device__ __forceinline__ static float finite(float base) {
    return base == -kInfinity ? 0 : base;
  }

  float base_[2] = {-kInfinity, -kInfinity};
  float total_[2] = {};    // Of this thread's columns alone.
  bool any_blind_ = true;  // Whether a row of the warp has no base yet.
};

}  // namespace seamcheck::optimized::cuda::hopper
