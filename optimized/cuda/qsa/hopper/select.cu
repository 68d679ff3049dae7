// A block keeps 32 queries, each with a shortlist and a bar. Its warpgroups score candidates at
// their own pace, and list those that reach the bar. When a list is full they synchronise, cut all
// lists down and raise the bars.
//
// A list always holds every candidate so far that reaches its bar. So the bar may be a guess: if K
// reach it in the end, the best K are among them. If not, the block starts again without guessing.
#include "optimized/cuda/common/dispatch.cuh"
#include "optimized/cuda/common/hopper/pipeline.cuh"
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/qsa/hopper/select.hpp"
#include "optimized/cuda/qsa/hopper/select_offers.cuh"

namespace seamcheck::optimized::cuda::hopper {
namespace {

constexpr int kMostKept = 512;
constexpr int kWarps = kSelectThreads / kWarpSize;

// A barrier that tells whether any warp of the group says yes. Rounds are numbered in order.
struct GroupVote {
  bool ayes[2][kGroupWarps];

  __device__ __forceinline__ bool any(bool yes, uint32_t round, int group) {
    if (lane_index() == 0) ayes[round % 2][warp_index() % kGroupWarps] = yes;
    named_barrier_sync(1 + group, kGroupThreads);
    return __any_sync(kAllLanes, ayes[round % 2][lane_index() % kGroupWarps]);
  }
};

// Returns whether any thread says yes.
//
// One barrier would do, but racecheck at times overlooks a single one among the groups' barriers.
// The warp's vote tells the compiler that its lanes agree.
__device__ __forceinline__ bool sync_block_or(bool yes = false) {
  __syncthreads();
  return __any_sync(kAllLanes, __syncthreads_or(yes));
}

struct Memory {
  QueryPanels queries;
  Board board;
  uint32_t steps_taken[kSelectGroups];
  GroupVote votes[kSelectGroups];
};
static_assert(sizeof(Memory) <= kSharedBytes);

// A fair sample of this share of a row very rarely holds this many of its best `kept`.
__device__ __forceinline__ int32_t most_in_sample(int32_t kept, float share) {
  constexpr float kDeviations = 4.5F;
  constexpr int32_t kSkew = 4;
  const float mean = kept * share;
  const float variance = fmaxf(mean * (1 - share), 1);
  return min(kept, static_cast<int32_t>(mean + kDeviations * variance * rsqrtf(variance)) + kSkew);
}

struct Job {
  int32_t* ids;  // Of the first query.
  int64_t ids_stride;
  int32_t kept;
  uint32_t common;  // The candidates that all queries have.
  uint32_t candidates;
};

// Each warp cuts its lists: in the end to the result, and before that to make room. Returns whether
// a guess has left one of them short.
__device__ __forceinline__ bool cut_lists(const Job& job, uint32_t steps, bool guess, bool finished,
                                          Memory& memory) {
  Board& board = memory.board;
  uint32_t taken = 0;
  for (const uint32_t group_steps : memory.steps_taken) taken += group_steps;
  bool short_list = false;
#pragma unroll 1
  for (int query = warp_index(); query < kSelectQueries; query += kWarps) {
    const uint32_t candidates = board.candidates[query];
    if (candidates == 0) continue;
    const int32_t count = board.counts[query];
    const int64_t bar = board.bars[query];
    // A list that was never cut holds all that its query has seen.
    const float share = bar == 0 ? __fdividef(count, candidates) : __fdividef(taken, steps);
    const int32_t wanted =
        guess && !finished ? most_in_sample(job.kept, fminf(share, 1)) : job.kept;
    const int32_t spare = finished ? 0 : wanted / 16;
    if (count < wanted) {
      short_list = finished;
      continue;
    }
    Shortlist& list = board.lists[query];
    const Finalists finalists(list, count, wanted, spare);
    if (finished) {
      finalists.write_ids(job.ids + query * job.ids_stride, candidates, list);
    } else {
      const int32_t left = finalists.store(list);
      if (lane_index() != 0) continue;
      board.counts[query] = left;
      board.bars[query] = max(bar, finalists.bar());
    }
  }
  return short_list;
}

// Returns whether all ids were written, as they always are without `guess`.
template <class T>
__device__ __forceinline__ bool choose(const Job& job, Comb comb, KeyPair<T> keys, bool guess,
                                       Memory& memory) {
  const int group = group_index();
  const uint32_t own_steps = (comb.steps() + kSelectGroups - 1 - group) / kSelectGroups;
  comb.start(group);
  const auto load_keys = [&] {
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      keys.load(slot, min(comb.id(slot), job.candidates - 1));
    }
  };
  load_keys();
  Board& board = memory.board;
  if (threadIdx.x < kSelectQueries) board.bars[threadIdx.x] = board.counts[threadIdx.x] = 0;
  sync_block_or();

  Offers offers{};
  uint32_t round = 0;
  // All warps of a group must agree to go on, since they multiply together.
  const auto must_wait = [&] {
    return memory.votes[group].any(enlist(offers, board), round++, group);
  };
  bool waiting = false;
  for (uint32_t taken = 0;;) {
    if (waiting) waiting = must_wait();
    for (; !waiting && taken < own_steps; ++taken) {
      Products products;
      keys.multiply(products, memory.queries);
      const uint32_t ids[2] = {comb.id(0), comb.id(1)};
      comb.advance();
      load_keys();
#pragma unroll
      for (int i = 0; i < 2 * kLaneQueries; ++i) {
        offers.scores[i / 2][i % 2] = score_of(products, i / 2, i % 2);
      }
      open_offers(offers, ids, job.common, board);
      waiting = must_wait();
    }
    if (group_thread() == 0) memory.steps_taken[group] = taken;
    const bool finished = !sync_block_or(waiting);
    const bool failed = sync_block_or(cut_lists(job, comb.steps(), guess, finished, memory));
    if (finished) return !failed;
  }
}

template <class T>
__global__ void __launch_bounds__(kSelectThreads, 1)
    choose_blocks(const __grid_constant__ SelectBlocks arguments) {
  // Late queries have most candidates, so they come first.
  const TablePlace place = find_tile(arguments.queries, kSelectQueries, gridDim.x - 1 - blockIdx.x);
  const Piece queries = arguments.queries.device[place.entry];
  const int32_t rows = min(queries.rows - place.row, kSelectQueries);
  if (rows <= 0) return;
  const int32_t kept = arguments.blocks.dim;
  int32_t* ids = row_of<int32_t>(arguments.blocks, queries, place.row, 0);
  // In every warp, each lane counts for one query.
  const int32_t own_row = place.row + min(lane_index(), rows - 1);
  const int32_t candidates = (queries.position(own_row) + 1) / arguments.block_size;
  for (int query = warp_index(); query < rows; query += kWarps) {
    const int32_t count = __shfl_sync(kAllLanes, candidates, query);
    for (int32_t id = lane_index(); count <= kept && id < kept; id += kWarpSize) {
      ids[query * arguments.blocks.token_stride + id] = id < count ? id : -1;
    }
  }
  const uint32_t choices = lane_index() < rows && candidates > kept ? candidates : 0;
  const Job job{ids, arguments.blocks.token_stride, kept, __reduce_min_sync(kAllLanes, choices),
                __reduce_max_sync(kAllLanes, choices)};
  if (job.candidates == 0) return;

  Memory& memory = shared_as<Memory>();
  if (threadIdx.x < kSelectQueries) memory.board.candidates[threadIdx.x] = choices;
  const KeyPair<T> keys(arguments.k_blocks, arguments.candidates.device[place.entry]);
  load_queries<T>(memory.queries, arguments.q, queries, place.row);
  const Comb comb(job.candidates);
#pragma unroll 1
  for (bool guess = true;; guess = false) {
    if (choose(job, comb, keys, guess, memory) || !guess) return;
  }
}

}  // namespace

bool fits_on_chip(const SelectBlocks& arguments) {
  return !arguments.weights.present() && arguments.q.heads <= kIndexHeads &&
         arguments.q.dim == kIndexDim && arguments.blocks.dim <= kMostKept &&
         arguments.k_blocks.token_stride >= 0 &&
         arguments.k_blocks.token_stride <= std::numeric_limits<int32_t>::max();
}

void select_on_chip(const SelectBlocks& arguments, Context& context) {
  const Grid grid{tile_count(arguments.queries, kSelectQueries), kSelectThreads, sizeof(Memory)};
  dispatch_dtype(arguments.q.dtype, [&](auto zero) {
    launch(choose_blocks<decltype(zero)>, grid, context, arguments);
  });
}

}  // namespace seamcheck::optimized::cuda::hopper
