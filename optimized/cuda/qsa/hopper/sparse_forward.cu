// The forward pass. As in the dense kernel, a warpgroup starts one step's scores together with the
// last step's weighted sum, and the two take turns at that. Keys and values share one pipeline, in
// the order of their use: K0, K1, V0, K2, V1 and so on.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/qsa/hopper/sparse_gather.cuh"
#include "optimized/cuda/qsa/hopper/sparse_weights.cuh"

namespace seamcheck::optimized::cuda::hopper {
namespace sparse {
namespace {

constexpr int kStages = 5;
constexpr int kLoadRegisters = 40;

// Named barriers.
constexpr int kQueriesLanded = 1;
constexpr int kFirstSchedulerBarrier = 2;

struct ForwardMemory {
  QueryPanels q;
  KeyPipeline<kStages> pipeline;
};
static_assert(sizeof(ForwardMemory) <= kSharedBytes);

struct ForwardWork {
  Links links;
  View q, k, v, o, lse;
  Scoring scoring;
  const float* sinks;
};

__device__ __forceinline__ void load(const ForwardWork& work, const Tile& tile,
                                     KeyPipeline<kStages>& pipeline) {
  const Piece piece = work.links.keys.device[tile.entry];
  const KeySource keys(work.k, piece, tile.key_head);
  const KeySource values(work.v, piece, tile.key_head);
  const int32_t steps = tile.steps(work.links);
  LinkStream stream = tile.stream(work.links, copier_index());
  PipelineState<kStages> pipe_state, landed;  // Publishing is two buffers behind.
  int32_t earlier = 0;
  int32_t item = stream.take().item;
#pragma unroll 1
  for (int32_t step = 0; step <= steps; ++step) {
    const int32_t later = stream.take().item;
    if (step < steps) {
      pipeline.fill(pipe_state, keys, item);
      if (step > 1) pipeline.publish<2>(landed);
    }
    if (step > 0) {
      pipeline.fill(pipe_state, values, earlier);
      if (steps > 1) pipeline.publish<2>(landed);
    }
    earlier = item;
    item = later;
  }
  if (steps == 0) return;
  pipeline.publish<1>(landed);
  pipeline.publish<0>(landed);
}

template <class T, bool kCapped>
__device__ __forceinline__ void mainloop(const ForwardWork& work, const Tile& tile, int32_t steps,
                                         ForwardMemory& memory, int group, SparseSoftmax& softmax,
                                         RowSums& sums) {
  gather_queries(memory.q, work.q, tile, group);
  const RowMask mask(tile, group);
  LinkStream stream = tile.stream(work.links, RowMask::place());
  Link link = stream.take();
  KeyPipeline<kStages>& pipeline = memory.pipeline;
  PipelineState<kStages> pipe_state;
  Scores scores;
  Fragments weights;
  const auto next_pipe_state = [&] {
    const PipelineState<kStages> taken = pipe_state;
    pipe_state.advance();
    return taken;
  };
  const auto start_scores = [&](PipelineState<kStages> keys) {
    start_row_products<T>(scores, memory.q, group * kGroupRows, pipeline.panels[keys.stage]);
  };
  const auto absorb_scores = [&](PipelineState<kStages> keys, const Choices& choices) {
    pipeline.release(keys);
    if constexpr (kCapped) work.scoring.softcap.squash_all(scores);
    mask.hide_future(scores, link);
    link = stream.take();
    softmax.absorb(scores, choices, work.scoring.scale_log2);
    pin(scores);
    // Waiting here keeps the assembler from moving the wait for the sums ahead of the softmax.
    pipeline.wait(pipe_state);
  };
  const auto warp_scheduler_sync = [&] {
    named_barrier_sync(kFirstSchedulerBarrier + group, kComputeThreads);
  };
  const auto warp_scheduler_arrive = [&] {
    named_barrier_arrive(kFirstSchedulerBarrier + 1 - group, kComputeThreads);
  };

  wait_for_queries(kQueriesLanded);
  if (group == 1) warp_scheduler_arrive();
  const PipelineState<kStages> first = next_pipe_state();
  pipeline.wait(first);
  start_scores(first);
  wait_for_products<0>(scores);
  absorb_scores(first, mask.choices(link));
  round_to_fragments<T>(weights, scores);
#pragma unroll 1
  for (int32_t left = steps - 1; left > 0; --left) {
    const PipelineState<kStages> keys = next_pipe_state();
    const PipelineState<kStages> values = next_pipe_state();
    const Choices choices = mask.choices(link);
    pipeline.wait(values);
    warp_scheduler_sync();
    start_scores(keys);
    start_weighted_sum<T>(sums, weights, pipeline.panels[values.stage]);
    warp_scheduler_arrive();
    wait_for_products<1>(scores);
    absorb_scores(keys, choices);
    wait_for_products<0>(sums);
    pipeline.release(values);
    round_to_fragments<T>(weights, scores);
    softmax.rescale(sums);
  }
  start_weighted_sum<T>(sums, weights, pipeline.panels[pipe_state.stage]);
  wait_for_products<0>(sums);
  if (group == 0) warp_scheduler_sync();  // Leaves no barrier half full.
}

template <class T, bool kCapped>
__device__ __forceinline__ void compute(const ForwardWork& work, const Tile& tile,
                                        ForwardMemory& memory, int group) {
  SparseSoftmax softmax;
  RowSums sums = {};
  const int32_t steps = tile.steps(work.links);
  if (steps > 0) mainloop<T, kCapped>(work, tile, steps, memory, group, softmax, sums);
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const QueryRow query = tile.own_query(group, slot);
    const JoinedRow row(softmax.base[slot], sum_over_lanes<4>(softmax.total[slot]),
                        work.sinks != nullptr ? work.sinks[query.head] : -kInfinity);
    store_sums<T>(work.o, query.offset(work.o, tile.queries), query.present() ? kSparseDim : 0,
                  sums, slot, {row.blend.fresh, 0});
    if (query.present() && lane_index() % 4 == 0) {
      *row_of<float>(work.lse, tile.queries, query.row, query.head) = row.lse;
    }
  }
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kThreads, 1)
    attend_sparsely(const __grid_constant__ ForwardWork work) {
  const Tile tile(work.links, blockIdx.x);
  if (tile.members <= 0) return;
  auto& memory = shared_as<ForwardMemory>();
  load_or_compute<kLoadRegisters>(
      memory.pipeline, [&] { load(work, tile, memory.pipeline); },
      [&](int group) { compute<T, kCapped>(work, tile, memory, group); });
}

}  // namespace
}  // namespace sparse

void attention(const SparseAttentionForward& arguments, Context& context) {
  const Context::Scope scope(context);
  const sparse::ForwardWork work{link_queries_to_blocks(arguments, kSparseTileRows, context),
                                 arguments.q,
                                 arguments.k,
                                 arguments.v,
                                 arguments.o,
                                 arguments.lse,
                                 Scoring::of(arguments.scale, arguments.softcap),
                                 arguments.sinks};
  const Grid grid{sparse::Tile::count(work.links), sparse::kThreads, sizeof(sparse::ForwardMemory)};
  dispatch_dtype(arguments.q.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(arguments.softcap != 0 ? sparse::attend_sparsely<T, true>
                                  : sparse::attend_sparsely<T, false>,
           grid, context, work);
  });
}

}  // namespace seamcheck::optimized::cuda::hopper
