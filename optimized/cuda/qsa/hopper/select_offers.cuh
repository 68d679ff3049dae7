// How scores get from a warp's registers into the shortlists.
#pragma once

#include <cstddef>

#include "optimized/cuda/qsa/hopper/select_list.cuh"
#include "optimized/cuda/qsa/hopper/select_scores.cuh"

namespace seamcheck::optimized::cuda::hopper {

constexpr int kWarpKeys = kGroupRows / kGroupWarps;

// The state of a block's queries.
struct Board {
  Shortlist lists[kSelectQueries];
  int64_t bars[kSelectQueries];
  int32_t counts[kSelectQueries];
  uint32_t candidates[kSelectQueries];  // 0 for a query that has no choice to make.
};

// A thread's scores of one step. Sets of its queries, and counts for them, take four bits a query.
struct Offers {
  static constexpr uint32_t kAll = 0x11111111;

  int32_t scores[kLaneQueries][2];
  int32_t seniorities[2];
  uint32_t open[2];  // The queries to which each key is still to be offered.

  __device__ __forceinline__ static uint32_t field(uint32_t fields, int j) {
    return fields >> 4 * j & 15;
  }
};

// Opens the offers of a step's keys to the queries that have them. All have those below `common`.
__device__ __forceinline__ void open_offers(Offers& offers, const uint32_t (&ids)[2],
                                            uint32_t common, const Board& board) {
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    offers.seniorities[slot] = seniority_of(ids[slot]);
    offers.open[slot] = Offers::kAll;
  }
  if (__all_sync(kAllLanes, ids[1] < common)) return;
#pragma unroll
  for (int i = 0; i < 2 * kLaneQueries; ++i) {
    if (ids[i % 2] >= for_lane_query(board.candidates, i / 2))
      offers.open[i % 2] -= 1U << i / 2 * 4;
  }
}

// The value of the lane that has this lane's place in another group of four.
__device__ __forceinline__ uint32_t from_quad(uint32_t value, int quad) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, 0x31f, -1;" : "+r"(value) : "r"(quad * 4));
  return value;
}

// Lists the warp's offers that reach their bars. Returns whether any list is full; offers to it
// stay open.
__device__ __forceinline__ bool enlist(Offers& offers, Board& board) {
  uint32_t good[2] = {};
#pragma unroll
  for (int j = 0; j < kLaneQueries; ++j) {
    const int64_t bar = for_lane_query(board.bars, j);
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      if (merit_of(offers.scores[j][slot], offers.seniorities[slot]) >= bar)
        good[slot] |= 1U << 4 * j;
    }
  }
  good[0] &= offers.open[0];
  good[1] &= offers.open[1];

  // Eight lanes share their queries. A count of 16 carries, but no lane has that many before it.
  const uint32_t own = good[0] + good[1];
  uint32_t before = own;
#pragma unroll
  for (int step = 4; step < kWarpSize; step *= 2) {
    const uint32_t earlier = __shfl_up_sync(kAllLanes, before, step);
    if (lane_index() >= step) before += earlier;
  }
  before -= own;

  // Each lane books the places in one list.
  const int booked = lane_index() / 4;
  const int32_t places =
      Offers::field(from_quad(before, 7), booked) + Offers::field(from_quad(own, 7), booked);
  int32_t* count = &for_lane_query(board.counts, booked);
  const int32_t start = atomicAdd(count, places);
  // A booking that might not fit is taken back. The count then stays too high for any other.
  const bool full = start > kListCapacity - kWarpKeys;
  if (full) atomicSub(count, places);
  const uint32_t full_lists = __ballot_sync(kAllLanes, full);
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    offers.open[slot] = good[slot] & full_lists >> lane_index() % 4;
    good[slot] ^= offers.open[slot];
  }

#pragma unroll
  for (int j = 0; j < kLaneQueries; ++j) {
    int32_t* to =
        for_lane_query(board.lists, j).scores + (from_quad(start, j) + Offers::field(before, j));
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      if ((good[slot] & 1U << 4 * j) == 0) continue;
      to[0] = offers.scores[j][slot];
      to[offsetof(Shortlist, seniorities) / sizeof *to] = offers.seniorities[slot];
      ++to;
    }
  }
  return full_lists != 0;
}

}  // namespace seamcheck::optimized::cuda::hopper
