// The forward pass. Blocks stay on the card and take tile after tile, so the next one loads while
// the last one is stored.
//
// Each computing warpgroup follows the list of its own 64 rows. The steps that the two have in
// common come first, and are loaded once. A warpgroup starts one step's scores together with the
// last step's weighted sum. Keys and values share one pipeline, in the order of their use: K0, K1,
// V0, K2, V1 and so on, and where the lists have parted, the first warpgroup's and then the
// second's.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/qsa/hopper/sparse_gather.cuh"
#include "optimized/cuda/qsa/hopper/sparse_weights.cuh"

namespace seamcheck::optimized::cuda::hopper {
namespace sparse {
namespace {

constexpr int kStages = 5;
constexpr int kLoadRegisters = 56;

// A named barrier.
constexpr int kTaskChosen = 1;

// After the block's last tile comes an idle one.
struct Task {
  Tile tile;
  SplitList list;
  Piece keys;
};
// One is being stored, the next is being computed, and the third is being chosen.
constexpr int kTasks = 3;

struct ForwardMemory {
  QueryPanels q;
  KeyPipeline<kStages> pipeline;
  Barrier q_full, q_empty;
  Task tasks[kTasks];

  // The loading warpgroup calls, once it has chosen a task and started the copies of its queries.
  __device__ __forceinline__ void announce() {
    arrive_after_copies(q_full);
    if (threadIdx.x == 0) q_full.arrive();
  }
};
static_assert(sizeof(ForwardMemory) <= kSharedBytes);

struct ForwardWork {
  TileLists<SplitList> links;
  View q, k, v, o, lse;
  Scoring scoring;
  const float* sinks;
  uint32_t* taken;  // Counts the tiles that follow each block's first.
  uint32_t tiles;
};

// Which warpgroups take a step, and whether they share its buffers.
struct Steps {
  int32_t shared;
  int32_t counts[kGroups];

  __device__ __forceinline__ explicit Steps(const SplitList& list)
      : shared(__shfl_sync(kAllLanes, list.common / kStepLinks, 0)),
        counts{__shfl_sync(kAllLanes, ceil_div(list.counts[0], kStepLinks), 0),
               __shfl_sync(kAllLanes, ceil_div(list.counts[1], kStepLinks), 0)} {}

  // A shared buffer is filled as the first warpgroup's.
  __device__ __forceinline__ bool fills(int group, int32_t step) const {
    const int32_t first = group == 0 ? 0 : shared;
    return static_cast<uint32_t>(step - first) < static_cast<uint32_t>(counts[group] - first);
  }
  __device__ __forceinline__ int32_t buffers() const {
    return 2 * (counts[0] + counts[1] - shared);
  }
};

__device__ __forceinline__ void choose_task(const ForwardWork& work, bool first, Task& task) {
  const Tiling& tiling = work.links.tiling;
  for (;; first = false) {
    const uint32_t index = first ? blockIdx.x : gridDim.x + atomicAdd(work.taken, 1);
    task.tile.queries.count = 0;
    if (index >= work.tiles) return;
    const Turn turn(index, tiling.count());
    task.tile = Tile(tiling, tiling.entry_of(turn.number), turn.number, turn.key_head);
    if (task.tile.idle()) continue;
    task.list = work.links.lists[turn.number];
    task.keys = work.links.keys.device[task.tile.queries.entry];
    return;
  }
}

// Starts a tile's copies, each as soon as its buffer is free.
__device__ __forceinline__ void load_tile(const ForwardWork& work, const Task& task,
                                          uint32_t parity, ForwardMemory& memory,
                                          PipelineState<kStages>& pipe_state) {
  const SplitList list = task.list;
  const auto item_of = [&](int group, int32_t step) {
    return list.at(group, step * kStepLinks + copier_index()).item;
  };
  int32_t items[kGroups] = {item_of(0, 0), item_of(1, 0)};
  const QuerySource queries(work.q, task.tile, QuerySource::half());
  memory.q_empty.wait(parity ^ 1);
#pragma unroll
  for (int group = 0; group < kGroups; ++group) queries.gather(memory.q, work.q, group, group);
  memory.announce();

  KeyPipeline<kStages>& pipeline = memory.pipeline;
  const KeySource keys(work.k, task.keys, task.tile.key_head);
  const KeySource values(work.v, task.keys, task.tile.key_head);
  const Steps steps(list);
  int32_t earlier[kGroups] = {};
#pragma unroll 1
  for (int32_t step = 0; step <= max(steps.counts[0], steps.counts[1]); ++step) {
    const int32_t later[kGroups] = {item_of(0, step + 1), item_of(1, step + 1)};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (steps.fills(group, step)) pipeline.fill(pipe_state, keys, items[group]);
      if (steps.fills(group, step - 1)) pipeline.fill(pipe_state, values, earlier[group]);
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      earlier[group] = items[group];
      items[group] = later[group];
    }
  }
}

__device__ __forceinline__ void load(const ForwardWork& work, ForwardMemory& memory) {
  PipelineState<kStages> pipe_state;
  uint32_t done = 0;
#pragma unroll 1
  for (;; ++done) {
    Task& task = memory.tasks[done % kTasks];
    if (threadIdx.x == 0) choose_task(work, done == 0, task);
    named_barrier_sync(kTaskChosen, kGroupThreads);
    if (__all_sync(kAllLanes, task.tile.idle())) break;
    load_tile(work, task, done % 2, memory, pipe_state);
  }
  memory.q_empty.wait(done % 2 ^ 1);
  memory.announce();
  commit_copies();
  wait_copies<0>();
}

// Where a computing warpgroup finds the keys of a step and the values of the step before. A phase
// is known only by its parity, which is enough: buffers land in order, and a warpgroup skips at
// most two between those that it waits for, or between `q_full` and its first.
struct Buffers {
  PipelineState<kStages> keys, values;

  // Follows the loading warpgroup's order, and moves `filled` past all of the step's buffers.
  __device__ __forceinline__ Buffers(const Steps& steps, int group, int32_t step,
                                     uint32_t& filled) {
    const uint32_t first_values = filled + steps.fills(0, step);
    const uint32_t second_keys = first_values + steps.fills(0, step - 1);
    const uint32_t second_values = second_keys + steps.fills(1, step);
    const int32_t apart = group == 0 ? -1 : step - steps.shared;
    const auto state = [](uint32_t index) {
      return PipelineState<kStages>{index % kStages, index / kStages % 2};
    };
    keys = state(apart >= 0 ? second_keys : filled);
    values = state(apart > 0 ? second_values : first_values);
    filled = second_values + steps.fills(1, step - 1);
  }
};

template <class T, bool kCapped>
__device__ __forceinline__ void mainloop(const ForwardWork& work, const Task& task,
                                         const Steps& steps, uint32_t filled, ForwardMemory& memory,
                                         int group, SparseSoftmax& softmax, RowSums& sums) {
  const int32_t count = group == 0 ? steps.counts[0] : steps.counts[1];
  if (count == 0) return memory.q_empty.arrive();
  const SplitList list = task.list;
  Link link = list.at(group, RowMask::place());
  const RowMask mask(task.tile, group);
  KeyPipeline<kStages>& pipeline = memory.pipeline;
  Buffers buffers(steps, group, 0, filled);
  Scores scores;
  Fragments weights;
  const auto release = [&](PipelineState<kStages> buffer, int32_t step) {
    pipeline.release(buffer, step < steps.shared ? 1 : kGroups);
  };
  const auto start_scores = [&] {
    start_row_products<T>(scores, memory.q, group * kGroupRows,
                          pipeline.panels[buffers.keys.stage]);
  };
  const auto start_sums = [&] {
    start_weighted_sum<T>(sums, weights, pipeline.panels[buffers.values.stage]);
  };
  const auto prepare_scores = [&](int32_t step) {
    release(buffers.keys, step);
    if (step + 1 == count) memory.q_empty.arrive();
    if constexpr (kCapped) work.scoring.softcap.squash_all(scores);
    mask.hide_future(scores, link);
    link = list.at(group, (step + 1) * kStepLinks + RowMask::place());
  };

  pipeline.wait(buffers.keys);
  start_scores();
  const Choices first = mask.choices(link);
  wait_for_products<0>(scores);
  prepare_scores(0);
  softmax.absorb<T, true>(scores, first, work.scoring.scale_log2, weights, sums);
  buffers = Buffers(steps, group, 1, filled);
#pragma unroll 1
  for (int32_t step = 1; step < count; ++step) {
    pipeline.wait(buffers.keys);
    start_scores();
    pipeline.wait(buffers.values);
    start_sums();
    const Choices choices = mask.choices(link);
    wait_for_products<1>(scores);
    prepare_scores(step);
    wait_for_products<0>(sums, weights);
    release(buffers.values, step - 1);
    buffers = Buffers(steps, group, step + 1, filled);
    softmax.absorb<T, false>(scores, choices, work.scoring.scale_log2, weights, sums);
  }
  pipeline.wait(buffers.values);
  start_sums();
  wait_for_products<0>(sums);
  release(buffers.values, count - 1);
}

template <class T>
__device__ __forceinline__ void store_rows(const ForwardWork& work, const Tile& tile, int group,
                                           const SparseSoftmax& softmax, const RowSums& sums) {
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const QueryRow query = tile.own_query(group, slot);
    const JoinedRow row(softmax.base[slot], sum_over_lanes<4>(softmax.total[slot]),
                        work.sinks != nullptr ? work.sinks[query.head] : -kInfinity);
    store_sums<T>(work.o, query.offset(work.o, tile.queries.piece),
                  query.present() ? kSparseDim : 0, sums, slot, {row.blend.fresh, 0});
    if (query.present() && lane_index() % 4 == 0) {
      *row_of<float>(work.lse, tile.queries.piece, query.row, query.head) = row.lse;
    }
  }
}

template <class T, bool kCapped>
__device__ __forceinline__ void compute(const ForwardWork& work, ForwardMemory& memory, int group) {
  uint32_t first_buffer = 0;
#pragma unroll 1
  for (uint32_t done = 0;; ++done) {
    memory.q_full.wait(done % 2);
    const Task& task = memory.tasks[done % kTasks];
    if (__all_sync(kAllLanes, task.tile.idle())) return;
    SparseSoftmax softmax;
    RowSums sums = {};
    const Steps steps(task.list);
    mainloop<T, kCapped>(work, task, steps, first_buffer, memory, group, softmax, sums);
    first_buffer = (first_buffer + steps.buffers()) % (2 * kStages);
    store_rows<T>(work, task.tile, group, softmax, sums);
  }
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kThreads, 1)
    attend_sparsely(const __grid_constant__ ForwardWork work) {
  auto& memory = shared_as<ForwardMemory>();
  if (threadIdx.x == 0) {
    memory.q_full.initialize(kGroupThreads + 1);
    memory.q_empty.initialize(kComputeThreads);
  }
  load_or_compute<kLoadRegisters>(
      memory.pipeline, [&] { load(work, memory); },
      [&](int group) { compute<T, kCapped>(work, memory, group); });
}

}  // namespace
}  // namespace sparse

void attention(const SparseAttentionForward& arguments, Context& context) {
  const Context::Scope scope(context);
  const auto links = link_halves_to_blocks(arguments, kSparseTileRows, context);
  const int64_t tiles = int64_t{links.tiling.count()} * links.key_heads;
  const sparse::ForwardWork work{links,
                                 arguments.q,
                                 arguments.k,
                                 arguments.v,
                                 arguments.o,
                                 arguments.lse,
                                 Scoring::of(arguments.scale, arguments.softcap),
                                 arguments.sinks,
                                 context.take<uint32_t>(1),
                                 static_cast<uint32_t>(tiles)};
  fill_bytes(work.taken, 0, sizeof(uint32_t), context);
  const Grid grid{std::min<int64_t>(tiles, multiprocessor_count()), sparse::kThreads,
                  sizeof(sparse::ForwardMemory)};
  dispatch_dtype(arguments.q.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(arguments.softcap != 0 ? sparse::attend_sparsely<T, true>
                                  : sparse::attend_sparsely<T, false>,
           grid, context, work);
  });
}

}  // namespace seamcheck::optimized::cuda::hopper
