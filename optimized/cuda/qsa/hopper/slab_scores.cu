// Scores a slab for indexers that do not fit on chip. Each computing warpgroup keeps 128
// candidates, and a tile of queries streams past both, one head at a time. The tensor cores work
// for one while the other rectifies and weighs.
#include "optimized/cuda/common/dispatch.cuh"
#include "optimized/cuda/common/hopper/pipeline.cuh"
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/qsa/hopper/select.hpp"
#include "optimized/cuda/qsa/slab.cuh"

namespace seamcheck::optimized::cuda::hopper {
namespace {

constexpr int kGroups = 2;
constexpr int kThreads = (kGroups + 1) * kGroupThreads;
constexpr int kQueries = kGroupRows;
constexpr int kGroupCandidates = 128;
constexpr int kBlockCandidates = kGroups * kGroupCandidates;

template <int kDim>
struct ScoreMemory {
  static constexpr int kStages = kDim == 256 ? 3 : 6;

  Panels<kGroupCandidates, kDim> keys[kGroups];
  Panels<kQueries, kDim> q[kStages];
  Pipeline<1> key_pipelines[kGroups];
  Pipeline<kStages> q_pipeline;
};

struct ScoreWork {
  CUtensorMap q, keys;
  SelectBlocks arguments;
  Slab slab;
  int32_t tiles;

  __device__ __forceinline__ int32_t first_candidate(int group) const {
    return blockIdx.x / tiles * kBlockCandidates + group * kGroupCandidates;
  }
  // A partial tile takes the last rows of its buffer: see map_panels().
  __device__ __forceinline__ int32_t skipped_keys(const SlabRows& part, int group) const {
    const int32_t left =
        arguments.candidates.device[part.place.entry].rows - first_candidate(group);
    return kGroupCandidates - min(max(left, 0), kGroupCandidates);
  }
  template <class Body>
  __device__ __forceinline__ void for_each_own_part(Body body) const {
    for_each_part(arguments, slab, blockIdx.x % tiles, kQueries, first_candidate(0), body);
  }
};

template <class Memory>
__device__ __forceinline__ void load(const ScoreWork& work, Memory& memory) {
  PipelineState<1> key_state;
  PipelineState<Memory::kStages> q_state;
  work.for_each_own_part([&](const SlabRows& part) {
    const Piece& keys = work.arguments.candidates.device[part.place.entry];
    const Piece& queries = work.arguments.queries.device[part.place.entry];
    Corner corner{part.count - kQueries, queries.first_row + part.place.row, 0, queries.batch};
    const auto load_head = [&] {
      memory.q[q_state.stage].load(work.q, corner,
                                   memory.q_pipeline.fill(q_state, sizeof memory.q[0]));
      q_state.advance();
      ++corner.head;
    };
    load_head();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      memory.keys[group].load(work.keys,
                              {-work.skipped_keys(part, group),
                               keys.first_row + work.first_candidate(group), 0, keys.batch},
                              memory.key_pipelines[group].fill(key_state, sizeof memory.keys[0]));
    }
    key_state.advance();
#pragma unroll 1
    while (corner.head < work.arguments.q.heads) load_head();
  });
}

using Totals = float[kGroupCandidates / 2];

__device__ __forceinline__ void store_row(uint32_t* scores, int32_t skipped, const Totals& totals,
                                          int slot) {
  const int lane_column = lane_index() % 4 * 2;
  const auto bits = [&](int column, int i) {
    return ordered_bits(totals[column / 2 + slot * 2 + i]);
  };
  scores += lane_column - skipped;
  if (skipped == 0) {
#pragma unroll
    for (int column = 0; column < kGroupCandidates; column += 8) {
      *reinterpret_cast<uint2*>(scores + column) = {bits(column, 0), bits(column, 1)};
    }
    return;
  }
#pragma unroll
  for (int column = 0; column < kGroupCandidates; column += 8) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (column + i + lane_column >= skipped) scores[column + i] = bits(column, i);
    }
  }
}

template <class T, class Memory>
__device__ __forceinline__ void compute(const ScoreWork& work, Memory& memory, int group) {
  const SelectBlocks& arguments = work.arguments;
  PipelineState<1> key_state;
  PipelineState<Memory::kStages> q_state;
  work.for_each_own_part([&](const SlabRows& part) {
    const Piece& queries = arguments.queries.device[part.place.entry];
    const auto own_row = [&](int slot) { return row_in_group(slot) - (kQueries - part.count); };
    const auto weights_of = [&](int slot) {
      return row_of<float>(arguments.weights, queries, part.place.row + max(own_row(slot), 0), 0);
    };
    const float* weights[2] = {weights_of(0), weights_of(1)};
    Totals totals = {};
    memory.key_pipelines[group].wait(key_state);
#pragma unroll 1
    for (int32_t head = 0; head < arguments.q.heads; ++head) {
      float weight[2] = {1, 1};
      for (int slot = 0; slot < 2 && arguments.weights.present(); ++slot) {
        weight[slot] = weights[slot][head * arguments.weights.head_stride];
      }
      Totals products;
      memory.q_pipeline.wait(q_state);
      start_row_products<T>(products, memory.q[q_state.stage], 0, memory.keys[group]);
      wait_for_products<0>(products);
      memory.q_pipeline.release(q_state);
      q_state.advance();
#pragma unroll
      for (int i = 0; i < kGroupCandidates / 2; ++i) {
        totals[i] += weight[slot_of(i)] * fmaxf(products[i], 0);
      }
    }
    memory.key_pipelines[group].release(key_state);
    key_state.advance();
    const int32_t skipped = work.skipped_keys(part, group);
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      if (own_row(slot) < 0) continue;
      store_row(part.scores + own_row(slot) * work.slab.stride + work.first_candidate(group),
                skipped, totals, slot);
    }
    __syncwarp();
  });
}

// There are registers enough for every role.
template <class T, class Memory>
__global__ void __launch_bounds__(kThreads, 1) score_heads(const __grid_constant__ ScoreWork work) {
  auto& memory = shared_as<Memory>();
  if (threadIdx.x == 0) {
    for (auto& pipeline : memory.key_pipelines) pipeline.initialize(1);
    memory.q_pipeline.initialize(kGroups);
  }
  fence_async_proxy();
  __syncthreads();
  const int group = group_index();
  if (group > 0) return compute<T>(work, memory, group - 1);
  if (warp_index() == 0 && elect_one_lane()) load(work, memory);
}

template <int kDim>
void score_slab(const SelectBlocks& arguments, const Slab& slab, Context& context) {
  if (context.sizing()) return;
  using Memory = ScoreMemory<kDim>;
  static_assert(sizeof(Memory) <= kSharedBytes);
  const ScoreWork work{map_panels(arguments.q, kQueries),
                       map_panels(arguments.k_blocks, kGroupCandidates), arguments, slab,
                       ceil_div(slab.rows, kQueries)};
  const Grid grid{work.tiles * ceil_div(slab.stride, kBlockCandidates), kThreads, sizeof(Memory)};
  dispatch_dtype(arguments.q.dtype, [&](auto zero) {
    launch(score_heads<decltype(zero), Memory>, grid, context, work);
  });
}

}  // namespace

bool serves(const SelectBlocks& arguments) {
  return (fits_on_chip(arguments) || (can_map(arguments.q) && can_map(arguments.k_blocks))) &&
         card_is_hopper();
}

void select_blocks(const SelectBlocks& arguments, Context& context) {
  if (fits_on_chip(arguments)) return select_on_chip(arguments, context);
  select_by_slabs(arguments, arguments.q.dim <= 128 ? score_slab<128> : score_slab<256>, context);
}

}  // namespace seamcheck::optimized::cuda::hopper
