// Selection, for a slab of queries at a time: tensor cores write the slab's scores, and then a
// block for each query finds its K-th best score by a radix search and keeps what reaches it.
#include <algorithm>

#include "optimized/cuda/attention/rows.cuh"
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/common/scan.cuh"
#include "optimized/cuda/qsa/qsa.hpp"
#include "optimized/cuda/qsa/slab.cuh"

namespace seamcheck::optimized::cuda {
namespace {

// A block of 2 x 2 warps scores this many queries against this many candidates.
constexpr int kTileQueries = 64;
constexpr int kTileCandidates = 128;
constexpr int kScoreThreads = 4 * kWarpSize;

// A thread for each value of a digit.
constexpr int kDigitBits = 8;
constexpr int kChooseThreads = 1 << kDigitBits;
constexpr int kChooseWarps = kChooseThreads / kWarpSize;

// A slab has about this many scores, but rows enough to fill the card.
constexpr int64_t kSlabScores = int64_t{1} << 24;
constexpr int64_t kLeastSlabRows = 512;

template <class T, int kDim>
__device__ __forceinline__ void score_tile(const SelectBlocks& arguments, const Slab& slab,
                                           const SlabRows& part, int32_t first_candidate) {
  const TablePlace place = part.place;
  const int32_t rows = part.count;
  const Piece queries = arguments.queries.device[place.entry];
  const int32_t candidates = candidates_of(queries, place.row + rows - 1, arguments.block_size);

  SharedArena arena;
  const auto q = arena.tile<T, kDim>(kTileQueries);
  const auto k = arena.tile<T, kDim>(kTileCandidates);
  const Piece& keys = arguments.candidates.device[place.entry];
  const TokenSpan key_span{keys.batch, keys.first_row, candidates};
  load_tile_async<kTileCandidates, kScoreThreads>(
      k, key_span.rows<T>(arguments.k_blocks, first_candidate));

  constexpr int kM = kTileQueries / 2 / 16;
  constexpr int kN = kTileCandidates / 2 / 16;
  const int warp_row = warp_index() / 2 * kM * 16;
  const int warp_column = warp_index() % 2 * kN * 16;
  Accumulator totals[kM][kN];
#pragma unroll 1
  for (int32_t head = 0; head < arguments.q.heads; ++head) {
    const TokenSpan query_span{queries.batch, queries.first_row + place.row, rows, head};
    load_tile_async<kTileQueries, kScoreThreads>(q, query_span.rows<T>(arguments.q));
    commit_copies();
    float weights[kM][2];
    for_each_row<kM>(warp_row, [&](int m, int slot, int row) {
      weights[m][slot] = arguments.weights.present() && row < rows
                             ? *row_of<float>(arguments.weights, queries, place.row + row, head)
                             : 1;
    });
    wait_copies<0>();
    __syncthreads();
    Accumulator products[kM][kN];
    multiply_transposed(products, q.from_row(warp_row), k.from_row(warp_column));
    __syncthreads();
    for_each_element(totals, [&](int m, int n, int i) {
      totals[m][n][i] += weights[m][Accumulator::row_slot(i)] * fmaxf(products[m][n][i], 0);
    });
  }

  for_each_row<kM>(warp_row, [&](int m, int slot, int row) {
    if (row >= rows) return;
    uint32_t* to = part.scores + row * slab.stride + first_candidate + warp_column;
#pragma unroll
    for (int eighth = 0; eighth < 2 * kN; ++eighth) {
      const float* pair = totals[m][eighth / 2].halves[eighth % 2] + slot * 2;
      *reinterpret_cast<uint2*>(to + eighth * 8 + Accumulator::column(0)) = {ordered_bits(pair[0]),
                                                                             ordered_bits(pair[1])};
    }
  });
}

template <class T, int kDim>
__global__ void __launch_bounds__(kScoreThreads, 2)
    score_candidates(const __grid_constant__ SelectBlocks arguments, const Slab slab) {
  const int32_t tiles = ceil_div(slab.rows, kTileQueries);
  const int32_t first_candidate = blockIdx.x / tiles * kTileCandidates;
  for_each_part(
      arguments, slab, blockIdx.x % tiles, kTileQueries, first_candidate,
      [&](const SlabRows& part) { score_tile<T, kDim>(arguments, slab, part, first_candidate); });
}

// All scores above `score` are kept, and the first `ties` that equal it.
struct Threshold {
  uint32_t score;
  int32_t ties;
};
constexpr int32_t kAllTies = INT32_MAX;

struct ChooseMemory {
  int32_t histogram[kChooseThreads];
  uint32_t above[kChooseThreads];  // These two have a bit for each score of a batch.
  uint32_t equal[kChooseThreads];
  int32_t scratch[kChooseWarps];
  Threshold threshold;
};

// A row's scores, a batch at a time in the block's registers. A row that fits is read only once.
// Places past its end hold 0, and so lose to every candidate.
class RowScores {
 public:
  static constexpr int kRun = 8;  // Neighbouring scores in one thread.
  static constexpr int kRuns = 4;
  static constexpr int32_t kBatch = kChooseThreads * kRuns * kRun;
  using Run = uint32_t[kRun];

  __device__ __forceinline__ RowScores(const uint32_t* scores, int32_t count)
      : scores_(scores), count_(count) {}

  __device__ __forceinline__ int32_t count() const { return count_; }

  // Calls body(index, run) for this thread's runs in the batch that starts at `first`.
  template <class Body>
  __device__ __forceinline__ void for_each_run(int32_t first, Body body) {
    const auto index = [](int i) { return i * kChooseThreads + static_cast<int>(threadIdx.x); };
    const auto left = [&](int i) { return count_ - first - index(i) * kRun; };
    if (first != held_) {
      held_ = first;
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        if (left(i) <= 0) continue;
        const auto* from = reinterpret_cast<const uint4*>(scores_ + first + index(i) * kRun);
        const uint4 halves[2] = {from[0], from[1]};
        memcpy(runs_[i], halves, sizeof halves);
      }
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        if (left(i) >= kRun) continue;
#pragma unroll
        for (int j = 0; j < kRun; ++j) runs_[i][j] = j < left(i) ? runs_[i][j] : 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (left(i) > 0) body(index(i), runs_[i]);
    }
  }

 private:
  const uint32_t* scores_;
  int32_t count_;
  int32_t held_ = -1;
  Run runs_[kRuns] = {};
};

// Fixes the threshold's digits from the top, until all that share them are wanted.
__device__ __forceinline__ Threshold find_threshold(RowScores& scores, int32_t kept,
                                                    ChooseMemory& memory) {
  Threshold threshold{0, kept};
  uint32_t fixed = 0;
  const uint32_t own_digit = kChooseThreads - 1 - threadIdx.x;
  memory.histogram[own_digit] = 0;
  __syncthreads();
#pragma unroll 1
  for (int shift = 32 - kDigitBits; shift >= 0 && threshold.ties != kAllTies; shift -= kDigitBits) {
    for (int32_t first = 0; first < scores.count(); first += RowScores::kBatch) {
      scores.for_each_run(first, [&](int, const RowScores::Run& run) {
#pragma unroll
        for (const uint32_t score : run) {
          if ((score & fixed) != threshold.score) continue;
          atomicAdd(memory.histogram + (score >> shift) % kChooseThreads, 1);
        }
      });
    }
    __syncthreads();
    const int32_t own = memory.histogram[own_digit];
    memory.histogram[own_digit] = 0;
    const int32_t wanted =
        threshold.ties - sum_over_block<kChooseThreads>(own, memory.scratch).before;
    if (wanted > 0 && wanted <= own) {
      memory.threshold = {threshold.score | own_digit << shift, wanted < own ? wanted : kAllTies};
    }
    __syncthreads();
    threshold = memory.threshold;
    fixed = ~0U << shift;
  }
  return threshold;
}

// A batch's winners are marked in bitmaps, and each thread then writes the ids of one word.
__device__ __forceinline__ void write_winners(RowScores& scores, Threshold threshold, int32_t* ids,
                                              ChooseMemory& memory) {
  // One sum counts both kinds of marks, in 16 bits each.
  constexpr int32_t kTie = 1 << 16;
  static_assert(RowScores::kBatch < kTie / 2);
  for (int32_t first = 0; first < scores.count(); first += RowScores::kBatch) {
    scores.for_each_run(first, [&](int index, const RowScores::Run& run) {
      uint32_t above = 0;
      uint32_t equal = 0;
#pragma unroll
      for (int i = 0; i < RowScores::kRun; ++i) {
        if (run[i] > threshold.score) above |= 1U << i;
        if (run[i] == threshold.score) equal |= 1U << i;
      }
      reinterpret_cast<uint8_t*>(memory.above)[index] = above;
      reinterpret_cast<uint8_t*>(memory.equal)[index] = equal;
    });
    __syncthreads();
    const int32_t first_id = first + threadIdx.x * 32;
    const uint32_t real = __funnelshift_lc(~0U, 0, max(scores.count() - first_id, 0));
    uint32_t winners = memory.above[threadIdx.x] & real;
    uint32_t equal = memory.equal[threadIdx.x] & real;
    const BlockSum sum =
        sum_over_block<kChooseThreads>(__popc(winners) + __popc(equal) * kTie, memory.scratch);
    for (int32_t ties = sum.before / kTie; equal != 0 && ties < threshold.ties; ++ties) {
      winners |= equal & -equal;
      equal &= equal - 1;
    }
    int32_t* to = ids + sum.before % kTie + min(sum.before / kTie, threshold.ties);
    for (; winners != 0; winners &= winners - 1) *to++ = first_id + __ffs(winners) - 1;
    const int32_t ties = min(sum.total / kTie, threshold.ties);
    ids += sum.total % kTie + ties;
    threshold.ties -= ties;
  }
}

__global__ void __launch_bounds__(kChooseThreads, 4)
    choose_best(const __grid_constant__ SelectBlocks arguments, const Slab slab) {
  const int32_t slab_row = blockIdx.x;
  const TablePlace place = find_row(arguments.queries, slab.first_row + slab_row);
  const Piece queries = arguments.queries.device[place.entry];
  if (place.row >= queries.rows) return;
  const int32_t count = candidates_of(queries, place.row, arguments.block_size);
  const int32_t kept = arguments.blocks.dim;
  int32_t* ids = row_of<int32_t>(arguments.blocks, queries, place.row, 0);
  if (count <= kept) {
    for (int32_t id = threadIdx.x; id < kept; id += kChooseThreads) ids[id] = id < count ? id : -1;
    return;
  }
  auto& memory = *reinterpret_cast<ChooseMemory*>(shared_memory());
  RowScores scores(slab.scores + slab_row * slab.stride, count);
  write_winners(scores, find_threshold(scores, kept, memory), ids, memory);
}

void score_on_any_card(const SelectBlocks& arguments, const Slab& slab, Context& context) {
  const int64_t blocks = ceil_div(slab.rows, kTileQueries) * (slab.stride / kTileCandidates);
  dispatch_dtype(arguments.q.dtype, [&](auto zero) {
    dispatch_head_size(arguments.q.dim, [&](auto size) {
      using T = decltype(zero);
      constexpr int kDim = decltype(size)::value;
      constexpr std::size_t kBytes = Tile<T, kDim>::bytes(kTileQueries + kTileCandidates);
      launch(score_candidates<T, kDim>, {blocks, kScoreThreads, kBytes}, context, arguments, slab);
    });
  });
}

}  // namespace

void select_by_slabs(const SelectBlocks& arguments, ScoreSlab* score_slab, Context& context) {
  const int32_t rows = arguments.queries.rows;
  if (rows == 0) return;
  Slab slab;
  int64_t slab_rows = rows;
  if (const int32_t most = arguments.candidates.most_rows(); most > arguments.blocks.dim) {
    slab.stride = ceil_div(most, kTileCandidates) * kTileCandidates;
    const int64_t fitting = kSlabScores / slab.stride / kTileQueries * kTileQueries;
    slab_rows = std::min(slab_rows, std::max(fitting, kLeastSlabRows));
  }
  const Context::Scope scope(context);
  slab.scores = context.take<uint32_t>(slab_rows * slab.stride);
  for (; slab.first_row < rows; slab.first_row += slab.rows) {
    slab.rows = std::min<int64_t>(slab_rows, rows - slab.first_row);
    if (slab.stride > 0) score_slab(arguments, slab, context);
    launch(choose_best, {slab.rows, kChooseThreads, sizeof(ChooseMemory)}, context, arguments,
           slab);
  }
}

void select_blocks(const SelectBlocks& arguments, Context& context) {
  select_by_slabs(arguments, score_on_any_card, context);
}

}  // namespace seamcheck::optimized::cuda
