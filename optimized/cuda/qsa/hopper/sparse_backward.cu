// The backward pass, in five products over the same tiles and steps as the forward one:
//
//   S = Q K^T -> P,  dP = do V^T -> dS = P * (dP - delta),  dq += dS K     each warpgroup, its rows
//   dv = P^T do                                                            the first, all rows
//   dk = dS^T Q                                                            the second, all rows
//
// dq stays in registers. A step's dk and dv are already summed over the tile's queries and heads,
// and are added atomically, 64 columns at a time. The next keys and values load meanwhile, so one
// buffer for each is enough. sparse_order.cuh has what makes those sums repeat.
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
  Job job;
};
static_assert(sizeof(BackwardMemory) <= kSharedBytes);

struct BackwardWork {
  TileLists<LinkList> links;
  View q, k, v, o, lse, d_o, dq;
  KeySums dk, dv;
  SumOrder order;
  float scale;
  Scoring scoring;
};

// One place of each step in a tile's list of blocks.
class LinkStream {
 public:
  __device__ __forceinline__ LinkStream(const Link* links, const LinkList& list, int place)
      : next_(links + list.first + place), left_(list.count - place) {}

  // Past the end, it links nothing to block 0.
  __device__ __forceinline__ Link take() {
    const Link link = left_ > 0 ? *next_ : Link{0, 0};
    next_ += kStepLinks;
    left_ -= kStepLinks;
    return link;
  }

 private:
  const Link* next_;
  int32_t left_;
};

__device__ __forceinline__ int32_t steps_of(const Job& job) {
  return __shfl_sync(kAllLanes, ceil_div(job.list.count, kStepLinks), 0);
}

__device__ __forceinline__ void load(const BackwardWork& work, BackwardMemory& memory) {
  const Job& job = memory.job;
  const KeySource keys(work.k, job.keys, job.tile.key_head);
  const KeySource values(work.v, job.keys, job.tile.key_head);
  LinkStream stream(work.links.links, job.list, copier_index());
  // The last thread has each step's highest block.
  const bool admits = work.order.fixed() && threadIdx.x == kGroupThreads - 1;
  const bool reports = work.order.fixed() && threadIdx.x == 0;
  PipelineState<2> pipe_state;
  int32_t later = stream.take().item;
#pragma unroll 1
  for (int32_t left = steps_of(job); left > 0; --left) {
    const uint32_t parity = pipe_state.parity;
    const int32_t item = later;
    later = stream.take().item;
    memory.pipeline.fill(pipe_state, values, item);
    memory.pipeline.fill(pipe_state, keys, item);
    if (admits) memory.keeper.admit(job, parity, left > 1 ? item + 1 : OrderKeeper::kAllBlocks);
    if (reports) memory.keeper.report(job, parity);
  }
  if (reports) memory.keeper.finish(job, pipe_state.parity);
  commit_copies();
  wait_copies<0>();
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
        stream_(work.links.links, memory.job.list, RowMask::place()) {
    const QuerySource queries(QuerySource::half() == 0 ? work.q : work.d_o, tile, group);
    queries.gather(memory.q, work.q, group, 0);
    queries.gather(memory.d_o, work.d_o, group, 1);
    const int32_t first_block = first_tile(memory.job.keys, tile.queries.entry, kSparseBlockKeys);
    key_sums_ = (group == 0 ? work.dv : work.dk).at(tile.key_head, memory.job.chain, first_block) +
                lane_index() % KeySums::kLineQuads;
    link_ = stream_.take();
    find_statistics(work, tile);
  }

  __device__ __forceinline__ void run(int32_t steps, RowSums& dq) {
    start_scores();
    named_barrier_arrive(kOperandsRead + group_, kComputeThreads);
    differentiate(mask_.choices(link_));
#pragma unroll 1
    for (int32_t left = steps - 1; left > 0; --left) {
      const int32_t block = find_gradients(dq);
      parity_ ^= 1;
      start_scores();
      wait_for_products<1>(second_);
      named_barrier_arrive(kOperandsRead + group_, kComputeThreads);
      const Choices choices = mask_.choices(link_);
      add_columns(block, 3, second_);
      if (ordered_) memory_.keeper.added.arrive();
      differentiate(choices);
    }
    const int32_t block = find_gradients(dq);
    wait_for_products<0>(second_);
    add_columns(block, 3, second_);
    if (ordered_) memory_.keeper.added.arrive();
  }

 private:
  __device__ __forceinline__ int first_row() const { return afresh(group_) * kGroupRows; }
  __device__ __forceinline__ PipelineState<2> pipe_state(uint32_t stage) const {
    return {stage, parity_};
  }

  // Four lanes share a row of `o`, which comes while the queries land.
  __device__ __forceinline__ void find_statistics(const BackwardWork& work, const Tile& tile) {
    constexpr int kParts = kSparseDim / 32;
    uint4 outputs[2][kParts] = {};
    float lse[2] = {};
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const QueryRow query = tile.own_query(group_, slot);
      if (!query.present()) continue;
      lse[slot] = *row_of<float>(work.lse, tile.queries.piece, query.row, query.head);
      const auto* from = reinterpret_cast<const uint4*>(
          row_of<T>(work.o, tile.queries.piece, query.row, query.head));
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        outputs[slot][part] = from[part * 4 + lane_index() % 4];
    }
    wait_for_queries(kQueriesLanded);
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int row = group_ * kGroupRows + row_in_group(slot);
      float delta = 0;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int column = (part * 4 + lane_index() % 4 ^ row % 8) * 8;
        float o[8];
        float d_o[8];
        load_8(o, reinterpret_cast<const T*>(&outputs[slot][part]));
        load_8(d_o,
               reinterpret_cast<const T*>(memory_.d_o.bytes + QueryPanels::offset(row, column)));
#pragma unroll
        for (int i = 0; i < 8; ++i) delta += o[i] * d_o[i];
      }
      // A row that sees nothing is hidden whatever its base, as long as that is finite.
      statistics_[slot] = {lse[slot] == -kInfinity ? 0 : lse[slot] * kLog2E,
                           sum_over_lanes<4>(delta)};
    }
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

  // Leaves the last 64 columns under way in `second_`, and returns the block that
  // this thread adds them to, or -1.
  __device__ __forceinline__ int32_t find_gradients(RowSums& dq) {
    start_weighted_sum<T>(dq, d_fragments_, memory_.pipeline.panels[kKeys]);
    const int32_t block = __shfl_sync(kAllLanes, link_.members != 0 ? link_.item : -1,
                                      warp_in_group() * kWarpLinks + lane_index() / 8);
    link_ = stream_.take();
    named_barrier_sync(kOperandsStored, kComputeThreads);
    start_columns(first_, 0);
    wait_for_products<1>(dq);
    memory_.pipeline.release(pipe_state(kKeys));
    start_columns(second_, 1);
    wait_for_products<1>(first_);
    if (ordered_) memory_.keeper.admitted.wait(parity_);
    add_columns(block, 0, first_);
    start_columns(first_, 2);
    wait_for_products<1>(second_);
    add_columns(block, 1, second_);
    start_columns(second_, 3);
    wait_for_products<1>(first_);
    add_columns(block, 2, first_);
    return block;
  }

  __device__ __forceinline__ void start_columns(Scores& result, int panel) const {
    const bool values = afresh(group_) == 0;
    start_column_products<T>(result, values ? memory_.weights : memory_.d_scores, 0,
                             values ? memory_.d_o : memory_.q, panel * kPanelColumns);
  }

  __device__ __forceinline__ void add_columns(int32_t block, int panel,
                                              const Scores& result) const {
    float4* sums = key_sums_ + int64_t{block} * KeySums::kBlockQuads;
#pragma unroll
    for (int line = 0; line < kPanelColumns / 8; ++line) {
      const float* four = result + line * 4;
      if (block < 0) continue;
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
__device__ __forceinline__ void compute(const BackwardWork& work, BackwardMemory& memory,
                                        int group) {
  const Tile& tile = memory.job.tile;
  RowSums dq = {};
  const int32_t steps = steps_of(memory.job);
  if (steps > 0) BackwardMainloop<T, kCapped>(work, tile, memory, group).run(steps, dq);
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const QueryRow query = tile.own_query(group, slot);
    store_sums<T>(work.dq, query.offset(work.dq, tile.queries.piece),
                  query.present() ? kSparseDim : 0, dq, slot, {work.scale, 0});
  }
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kThreads, 1)
    sparse_gradients(const __grid_constant__ BackwardWork work) {
  auto& memory = shared_as<BackwardMemory>();
  if (threadIdx.x == 0) {
    work.order.take(work.links, memory.job);
    memory.keeper.initialize();
  }
  __syncthreads();
  if (__all_sync(kAllLanes, memory.job.tile.idle())) return;
  load_or_compute<kLoadRegisters>(
      memory.pipeline, [&] { load(work, memory); },
      [&](int group) { compute<T, kCapped>(work, memory, group); });
}

}  // namespace
}  // namespace sparse

void attention(const SparseAttentionBackward& arguments, Context& context) {
  const SparseAttentionForward& forward = arguments.forward;
  const Context::Scope scope(context);
  const auto links = link_tiles_to_blocks(forward, kSparseTileRows, context);
  const auto order =
      arguments.deterministic ? sparse::take_fixed_order(links, context) : sparse::SumOrder{};
  const sparse::BackwardWork work{
      links,
      forward.q,
      forward.k,
      forward.v,
      forward.o,
      forward.lse,
      arguments.d_o,
      arguments.dq,
      sparse::take_key_sums(forward.keys, forward.k.heads, order.chains, context),
      sparse::take_key_sums(forward.keys, forward.k.heads, order.chains, context),
      order,
      forward.scale,
      Scoring::of(forward.scale, forward.softcap)};
  const Grid grid{int64_t{links.tiling.count()} * links.key_heads, sparse::kThreads,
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
