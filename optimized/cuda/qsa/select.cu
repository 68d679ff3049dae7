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

struct ChooseMemory {
  int32_t histogram[kChooseThreads];
  int32_t scratch[kChooseWarps];
  int32_t above[kChooseWarps];
  int32_t equal[kChooseWarps];
  Threshold threshold;
};

// Fixes the threshold's digits from the top.
__device__ __forceinline__ Threshold find_threshold(const uint32_t* scores, int32_t count,
                                                    int32_t kept, ChooseMemory& memory) {
  Threshold threshold{0, kept};
  uint32_t fixed = 0;
  const uint32_t own_digit = kChooseThreads - 1 - threadIdx.x;
  memory.histogram[own_digit] = 0;
  __syncthreads();
  for (int shift = 32 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    for (int32_t first = threadIdx.x * 4; first < count; first += kChooseThreads * 4) {
      const uint4 four = *reinterpret_cast<const uint4*>(scores + first);
      const uint32_t values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < count && (values[i] & fixed) == threshold.score) {
          atomicAdd(memory.histogram + (values[i] >> shift) % kChooseThreads, 1);
        }
      }
    }
    __syncthreads();
    const int32_t own = memory.histogram[own_digit];
    memory.histogram[own_digit] = 0;
    const int32_t wanted =
        threshold.ties - sum_over_block<kChooseThreads>(own, memory.scratch).before;
    if (wanted > 0 && wanted <= own)
      memory.threshold = {threshold.score | own_digit << shift, wanted};
    __syncthreads();
    threshold = memory.threshold;
    fixed = ~0U << shift;
  }
  return threshold;
}

// Each warp takes a run of the candidates: first to count, then to write its ids in their places.
__device__ __forceinline__ void write_winners(const uint32_t* scores, int32_t count,
                                              Threshold threshold, int32_t* ids,
                                              ChooseMemory& memory) {
  const int32_t share = ceil_div(count, kChooseThreads) * kWarpSize;
  const int32_t begin = warp_index() * share;
  const int32_t end = min(begin + share, count);
  int32_t above = 0;
  int32_t equal = 0;
#pragma unroll 4
  for (int32_t id = begin + lane_index(); id < end; id += kWarpSize) {
    above += scores[id] > threshold.score;
    equal += scores[id] == threshold.score;
  }
  above = sum_over_lanes(above);
  equal = sum_over_lanes(equal);
  if (lane_index() == 0) {
    memory.above[warp_index()] = above;
    memory.equal[warp_index()] = equal;
  }
  __syncthreads();

  above = equal = 0;
  for (int warp = 0; warp < warp_index(); ++warp) {
    above += memory.above[warp];
    equal += memory.equal[warp];
  }
  const uint32_t earlier_lanes = (1U << lane_index()) - 1;
  for (int32_t first = begin; first < end; first += kWarpSize) {
    const int32_t id = first + lane_index();
    const bool is_above = id < end && scores[id] > threshold.score;
    const bool is_equal = id < end && scores[id] == threshold.score;
    const uint32_t lanes_above = __ballot_sync(kAllLanes, is_above);
    const uint32_t lanes_equal = __ballot_sync(kAllLanes, is_equal);
    const int32_t earlier_ties = equal + __popc(lanes_equal & earlier_lanes);
    if (is_above || (is_equal && earlier_ties < threshold.ties)) {
      ids[above + __popc(lanes_above & earlier_lanes) + min(earlier_ties, threshold.ties)] = id;
    }
    above += __popc(lanes_above);
    equal += __popc(lanes_equal);
  }
}

__global__ void __launch_bounds__(kChooseThreads)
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
  const uint32_t* scores = slab.scores + slab_row * slab.stride;
  write_winners(scores, count, find_threshold(scores, count, kept, memory), ids, memory);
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
