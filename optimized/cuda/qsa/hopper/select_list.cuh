// A query's shortlist of candidates in shared memory, and how a warp cuts it down.
//
// A candidate's merit is its score's bits, which order as integers since no score is negative, and
// then its seniority, which falls as its id rises. No two merits are equal, so the best K are one
// set, in whatever order they arrive.
#pragma once

#include <cstdint>
#include <limits>

#include "optimized/cuda/common/numbers.cuh"

namespace seamcheck::optimized::cuda::hopper {

constexpr int kListCapacity = 768;
constexpr int kLaneEntries = kListCapacity / kWarpSize;
constexpr int32_t kAbsent = -1;  // As a score or a seniority.

__device__ __forceinline__ int32_t seniority_of(uint32_t id) {
  return id ^ std::numeric_limits<int32_t>::max();
}

__device__ __forceinline__ int64_t merit_of(int32_t score, int32_t seniority) {
  return bits_as<int64_t>(int2{seniority, score});
}

struct alignas(16) Shortlist {
  int32_t scores[kListCapacity];
  int32_t seniorities[kListCapacity];
  int32_t padding[4];  // Puts neighbouring lists in different banks.
};

struct Cut {
  int32_t value;
  int32_t reaching;
  int32_t above;  // Known only if `reaching` is too many, which ties cause.
};

// Bisects for a value that `wanted` to `wanted + spare` of the warp's `count` values reach.
__device__ __forceinline__ Cut find_cut(const int32_t (&values)[kLaneEntries], int32_t count,
                                        int32_t wanted, int32_t spare) {
  // Zeros are common and far from other scores, so the search starts just below the least other.
  uint32_t below_least = ~0U;
  int32_t most = 0;
#pragma unroll
  for (const int32_t value : values) {
    below_least = min(below_least, static_cast<uint32_t>(value - 1));
    most = max(most, value);
  }
  int32_t high = __reduce_max_sync(kAllLanes, most);
  int32_t low = min(__reduce_min_sync(kAllLanes, below_least), static_cast<uint32_t>(high));
  Cut cut{0, count, 0};
  while (cut.reaching > wanted + spare && low < high) {
    const int32_t middle = high - (high - low) / 2;
    uint32_t under[2] = {};
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) {
      under[i % 2] += static_cast<uint32_t>(values[i] - middle) >> 31;
    }
    const int32_t reaching = kListCapacity - __reduce_add_sync(kAllLanes, under[0] + under[1]);
    if (reaching >= wanted) {
      low = cut.value = middle;
      cut.reaching = reaching;
    } else {
      high = middle - 1;
      cut.above = reaching;
    }
  }
  return cut;
}

// The best entries of a list, in a warp's registers. The list's memory is then free.
class Finalists {
 public:
  // Keeps `wanted` to `wanted + spare` of the first `count` entries, which are at least `wanted`.
  __device__ __forceinline__ Finalists(const Shortlist& list, int32_t count, int32_t wanted,
                                       int32_t spare) {
    read(scores_, list.scores, [&](int, int place) { return place < count; });
    const Cut cut = find_cut(scores_, count, wanted, spare);
    int32_t seniority = 0;
    if (cut.reaching > wanted + spare) {
      read(seniorities_, list.seniorities, [&](int i, int) { return scores_[i] == cut.value; });
      seniority = find_cut(seniorities_, cut.reaching - cut.above, wanted - cut.above, spare).value;
    }
    bar_ = merit_of(cut.value, seniority);
    read(seniorities_, list.seniorities, [](int, int) { return true; });
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) {
      if (merit_of(scores_[i], seniorities_[i]) < bar_) seniorities_[i] = kAbsent;
    }
    __syncwarp();
  }

  // The entries that were kept are those whose merit reaches this.
  __device__ __forceinline__ int64_t bar() const { return bar_; }

  // Returns how many there are.
  __device__ __forceinline__ int32_t store(Shortlist& list) const {
    int32_t own = 0;
#pragma unroll
    for (const int32_t seniority : seniorities_) own += seniority != kAbsent;
    const int32_t end = running_sum_over_lanes(own);
    int32_t place = end - own;
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) {
      if (seniorities_[i] == kAbsent) continue;
      list.scores[place] = scores_[i];
      list.seniorities[place++] = seniorities_[i];
    }
    return __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }

  // Sorts the ids, all below `candidates`, by marking them in a bitmap, one window after another.
  __device__ __forceinline__ void write_ids(int32_t* ids, uint32_t candidates,
                                            Shortlist& scratch) const {
    constexpr uint32_t kWordBits = 32;
    // An odd number of words for each lane avoids bank conflicts.
    const int words = min(ceil_div(candidates, kWordBits * kWarpSize) | 1, kLaneEntries - 1);
    const uint32_t window = words * kWordBits * kWarpSize;
    auto* bitmap = reinterpret_cast<uint32_t*>(scratch.scores);
    const int own_word = lane_index() * words;
    int32_t* sorted = scratch.seniorities;
    int32_t count = 0;
    for (uint32_t first = 0; first < candidates; first += window) {
      for (int word = 0; word < words; ++word) bitmap[own_word + word] = 0;
      __syncwarp();
#pragma unroll
      for (const int32_t seniority : seniorities_) {
        const uint32_t bit = seniority_of(first) - static_cast<uint32_t>(seniority);
        if (seniority == kAbsent || bit >= window) continue;
        atomicOr(bitmap + bit / kWordBits, 1U << bit % kWordBits);
      }
      __syncwarp();
      int32_t own = 0;
      for (int word = 0; word < words; ++word) own += __popc(bitmap[own_word + word]);
      const int32_t end = count + running_sum_over_lanes(own);
      int32_t place = end - own;
      for (int word = own_word; word < own_word + words; ++word) {
        for (uint32_t bits = bitmap[word]; bits != 0; bits &= bits - 1) {
          sorted[place++] = first + word * kWordBits + __ffs(bits) - 1;
        }
      }
      count = __shfl_sync(kAllLanes, end, kWarpSize - 1);
    }
    __syncwarp();
    for (int32_t slot = lane_index(); slot < count; slot += kWarpSize) ids[slot] = sorted[slot];
  }

 private:
  // Entry i, from `place` in the list, is absent unless present(i, place).
  template <class Predicate>
  __device__ __forceinline__ static void read(int32_t (&to)[kLaneEntries], const int32_t* from,
                                              Predicate present) {
#pragma unroll
    for (int i = 0; i < kLaneEntries; i += 4) {
      const int place = i * kWarpSize + lane_index() * 4;
      const int4 four = *reinterpret_cast<const int4*>(from + place);
      const int32_t values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) to[i + j] = present(i + j, place + j) ? values[j] : kAbsent;
    }
  }

  int32_t scores_[kLaneEntries];
  int32_t seniorities_[kLaneEntries];
  int64_t bar_;
};

}  // namespace seamcheck::optimized::cuda::hopper
