// The backward pass, in five products over the same tiles and steps as the forward one:
//
//   S = Q K^T -> P,  dP = do V^T -> dS = P * (dP - delta),  dq += dS K     each warpgroup, its rows
//   dv = P^T do                                                            the first, all rows
//   dk = dS^T Q                                                            the second, all rows
//
// dq stays in registers. A step's dk and dv are already summed over the tile's queries and heads,
// and are added atomically, 64 columns at a time. The next keys and values load meanwhile, so one
// buffer for each is enough. sparse_order.cuh has what makes those sums repeat.
#include "optimized/cuda/attention/backward.cuh"
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/qsa/hopper/sparse_gather.cuh"
#include "optimized/cuda/qsa/hopper/sparse_order.cuh"
#include "optimized/cuda/qsa/hopper/sparse_sums.cuh"
#include "optimized/cuda/qsa/hopper/sparse_weights.cuh"

namespace seamcheck::optimized::cuda::hopper {
namespace sparse {
namespace {

constexpr int kLoadRegisters = 24;

// Stages of the pipeline, in the order of their release.
constexpr uint32_t kValues = 0;
constexpr uint32_t kKeys = 1;

// Named barriers.
constexpr int kQueriesLanded = 1;
constexpr int kOperandsStored = 2;
constexpr int kOperandsRead = 3;  // And the next: one for each warpgroup.

using OperandPanels = Panels<kSparseTileRows, kStepKeys>;

struct BackwardMemory {
  QueryPanels q, d_o;
  OperandPanels weights, d_scores;
  KeyPipeline<2> pipeline;
  OrderKeeper keeper;
};
static_assert(sizeof(BackwardMemory) <= kSharedBytes);

struct BackwardWork {
  Links links;
  View q, k, v, d_o, dq;
  const Statistics* statistics;
  KeySums dk, dv;
  SumOrder order;
  float scale;
  Scoring scoring;
};

__device__ __forceinline__ void load(const BackwardWork& work, const Tile& tile,
                                     BackwardMemory& memory) {
  KeyPipeline<2>& pipeline = memory.pipeline;
  // The last thread has each step's highest block.
  const bool keeps_order = work.order.fixed() && threadIdx.x == kGroupThreads - 1;
  if (keeps_order) memory.keeper.start(work.order, tile);
  const Piece piece = work.links.keys.device[tile.entry];
  const KeySource keys(work.k, piece, tile.key_head);
  const KeySource values(work.v, piece, tile.key_head);
  LinkStream stream = tile.stream(work.links, copier_index());
  PipelineState<2> pipe_state, landed;
  int32_t later = stream.take().item;
#pragma unroll 1
  for (int32_t left = tile.steps(work.links); left > 0; --left) {
    const int32_t item = later;
    later = stream.take().item;
    pipeline.fill(pipe_state, values, item);
    pipeline.fill(pipe_state, keys, item);
    pipeline.publish<1>(landed);
    pipeline.publish<0>(landed);
    if (keeps_order) memory.keeper.admit_step(left > 1 ? item + 1 : OrderKeeper::kAllBlocks);
  }
  if (keeps_order) memory.keeper.finish();
}

// Keeps the compiler from lifting what follows from `value` out of a loop, and then spilling it.
template <class Integer>
__device__ __forceinline__ Integer afresh(Integer value) {
  asm volatile("" : "+r"(value));
  return value;
}

// A computing warpgroup on its way through a tile's steps.
template <class T, bool kCapped>
class BackwardMainloop {
 public:
  __device__ __forceinline__ BackwardMainloop(const BackwardWork& work, const Tile& tile,
                                              BackwardMemory& memory, int group)
      : memory_(memory),
        ordered_(work.order.fixed()),
        group_(group),
        scoring_(work.scoring),
        mask_(tile, group),
        stream_(tile.stream(work.links, RowMask::place())) {
    gather_queries(memory.q, work.q, tile, group);
    gather_queries(memory.d_o, work.d_o, tile, group);
    const int32_t first_block =
        first_tile(work.links.keys.device[tile.entry], tile.entry, kSparseBlockKeys);
    key_sums_ = (group == 0 ? work.dv : work.dk)
                    .at(tile.key_head, tile.number % work.order.chains, first_block) +
                lane_index() % KeySums::kLineQuads;
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const QueryRow query = tile.own_query(group, slot);
      Statistics& own = statistics_[slot];
      own = query.present()
                ? work.statistics[statistics_index(tile.queries.offset, query, work.q.heads)]
                : Statistics{0, 0};
      if (own.lse_log2 == -kInfinity) own.lse_log2 = 0;  // All of that row is hidden.
    }
  }

  __device__ __forceinline__ void run(int32_t steps, RowSums& dq) {
    link_ = stream_.take();
    wait_for_queries(kQueriesLanded);
    start_scores();
    named_barrier_arrive(kOperandsRead + group_, kComputeThreads);
    differentiate(mask_.choices(link_));
#pragma unroll 1
    for (int32_t left = steps - 1; left > 0; --left) {
      float4* sums = find_gradients(dq);
      parity_ ^= 1;
      start_scores();
      wait_for_products<1>(second_);
      named_barrier_arrive(kOperandsRead + group_, kComputeThreads);
      const Choices choices = mask_.choices(link_);
      add_columns(sums, 3, second_);
      if (ordered_) memory_.keeper.added.arrive();
      differentiate(choices);
    }
    float4* sums = find_gradients(dq);
    wait_for_products<0>(second_);
    add_columns(sums, 3, second_);
    if (ordered_) memory_.keeper.added.arrive();
  }

 private:
  __device__ __forceinline__ int first_row() const { return afresh(group_) * kGroupRows; }
  __device__ __forceinline__ PipelineState<2> pipe_state(uint32_t stage) const {
    return {stage, parity_};
  }

  __device__ __forceinline__ void start_scores() {
    memory_.pipeline.wait(pipe_state(kKeys));
    start_row_products<T>(first_, memory_.q, first_row(), memory_.pipeline.panels[kKeys]);
  }

  // From the started scores to P and dS in shared memory, and dS in `d_fragments_` too.
  __device__ __forceinline__ void differentiate(const Choices& choices) {
    Scores& weights = first_;
    Scores& d_scores = second_;
    memory_.pipeline.wait(pipe_state(kValues));
    start_row_products<T>(d_scores, memory_.d_o, first_row(), memory_.pipeline.panels[kValues]);
    wait_for_products<1>(weights);
    if constexpr (kCapped) scoring_.softcap.squash_all(weights);
    mask_.hide_future(weights, link_);
    Scores exponentials;
    memcpy(exponentials, weights, sizeof weights);
    exponentiate(exponentials, choices, scoring_.scale_log2,
                 {statistics_[0].lse_log2, statistics_[1].lse_log2});
    Fragments rounded;
    round_to_fragments<T>(rounded, exponentials);
#pragma unroll
    for (int i = 0; i < kStepKeys / 2; ++i) {
      weights[i] = kCapped ? exponentials[i] * Softcap::slope(weights[i]) : exponentials[i];
    }
    if constexpr (kCapped) pin(weights);
    named_barrier_sync(kOperandsRead + 1 - group_, kComputeThreads);
    memory_.weights.store(first_row(), rounded);

    wait_for_products<0>(d_scores);
    memory_.pipeline.release(pipe_state(kValues));
#pragma unroll
    for (int i = 0; i < kStepKeys / 2; ++i) {
      d_scores[i] = weights[i] * (d_scores[i] - statistics_[slot_of(i)].delta);
    }
    round_to_fragments<T>(d_fragments_, d_scores);
    memory_.d_scores.store(first_row(), d_fragments_);
    fence_async_proxy();
  }

  // Leaves the last 64 columns under way in `second_`, and returns where they belong.
  __device__ __forceinline__ float4* find_gradients(RowSums& dq) {
    start_weighted_sum<T>(dq, d_fragments_, memory_.pipeline.panels[kKeys]);
    const int32_t item =
        __shfl_sync(kAllLanes, link_.item, warp_in_group() * kWarpLinks + lane_index() / 8);
    float4* sums = key_sums_ + int64_t{item} * KeySums::kBlockQuads;
    link_ = stream_.take();
    named_barrier_sync(kOperandsStored, kComputeThreads);
    start_columns(first_, 0);
    wait_for_products<1>(dq);
    memory_.pipeline.release(pipe_state(kKeys));
    start_columns(second_, 1);
    wait_for_products<1>(first_);
    if (ordered_) memory_.keeper.admitted.wait(parity_);
    add_columns(sums, 0, first_);
    start_columns(first_, 2);
    wait_for_products<1>(second_);
    add_columns(sums, 1, second_);
    start_columns(second_, 3);
    wait_for_products<1>(first_);
    add_columns(sums, 2, first_);
    return sums;
  }

  __device__ __forceinline__ void start_columns(Scores& result, int panel) const {
    const bool values = afresh(group_) == 0;
    start_column_products<T>(result, values ? memory_.weights : memory_.d_scores, 0,
                             values ? memory_.d_o : memory_.q, panel * kPanelColumns);
  }

  __device__ __forceinline__ static void add_columns(float4* sums, int panel,
                                                     const Scores& result) {
#pragma unroll
    for (int line = 0; line < kPanelColumns / 8; ++line) {
      const float* four = result + line * 4;
      add_atomically(sums + (panel * kPanelColumns / 8 + line) * KeySums::kLineQuads,
                     {four[0], four[1], four[2], four[3]});
    }
  }

  BackwardMemory& memory_;
  const bool ordered_;
  const int group_;
  const Scoring scoring_;
  const RowMask mask_;
  LinkStream stream_;
  Link link_;
  float4* key_sums_;
  Statistics statistics_[2];
  uint32_t parity_ = 0;
  // Beside dq there are registers for just two results, which all other products take in turn.
  Scores first_, second_;
  Fragments d_fragments_;
};

template <class T, bool kCapped>
__device__ __forceinline__ void compute(const BackwardWork& work, const Tile& tile,
                                        BackwardMemory& memory, int group) {
  RowSums dq = {};
  const int32_t steps = tile.steps(work.links);
  if (steps > 0) BackwardMainloop<T, kCapped>(work, tile, memory, group).run(steps, dq);
  const Tile again(work.links, memory.keeper.index,
                   work.order.heads);  // Cheaper than keeping it in registers.
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const QueryRow query = again.own_query(group, slot);
    store_sums<T>(work.dq, query.offset(work.dq, again.queries), query.present() ? kSparseDim : 0,
                  dq, slot, {work.scale, 0});
  }
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kThreads, 1)
    sparse_gradients(const __grid_constant__ BackwardWork work) {
  auto& memory = shared_as<BackwardMemory>();
  if (threadIdx.x == 0) memory.keeper.initialize(work.order);
  __syncthreads();
  const Tile tile(work.links, __shfl_sync(kAllLanes, memory.keeper.index, 0), work.order.heads);
  if (tile.members <= 0) return;
  load_or_compute<kLoadRegisters>(
      memory.pipeline, [&] { load(work, tile, memory); },
      [&](int group) { compute<T, kCapped>(work, tile, memory, group); });
}

}  // namespace
}  // namespace sparse

void attention(const SparseAttentionBackward& arguments, Context& context) {
  const SparseAttentionForward& forward = arguments.forward;
  const Context::Scope scope(context);
  AttentionBackward results{forward.q, forward.k, forward.v, forward.o, forward.lse, arguments.d_o};
  results.queries = forward.queries;
  const Links links = link_queries_to_blocks(forward, kSparseTileRows, context);
  const auto order =
      arguments.deterministic ? sparse::take_fixed_order(links, context) : sparse::SumOrder{};
  const sparse::BackwardWork work{
      links,
      forward.q,
      forward.k,
      forward.v,
      arguments.d_o,
      arguments.dq,
      compute_statistics(results, context),
      sparse::take_key_sums(forward.keys, forward.k.heads, order.chains, context),
      sparse::take_key_sums(forward.keys, forward.k.heads, order.chains, context),
      order,
      forward.scale,
      Scoring::of(forward.scale, forward.softcap)};
  const Grid grid{sparse::Tile::count(work.links), sparse::kThreads,
                  sizeof(sparse::BackwardMemory)};
  dispatch_dtype(forward.q.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(forward.softcap != 0 ? sparse::sparse_gradients<T, true>
                                : sparse::sparse_gradients<T, false>,
           grid, context, work);
  });
  sparse::store_key_gradient(work.dk, arguments.dk, forward.keys, forward.scale, context);
  sparse::store_key_gradient(work.dv, arguments.dv, forward.keys, 1, context);
}

}  // namespace seamcheck::optimized::cuda::hopper
