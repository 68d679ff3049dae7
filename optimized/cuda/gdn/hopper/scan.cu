// The scans on Hopper. A task is one segment of one value head. A block stays on its multiprocessor
// and takes one task after another, so that its pipeline stays full. It has four warpgroups:
//
//     a copier, whose warps drive the copy engine;
//     one or two solvers, which find P and the inverse a chunk or two ahead (solver.cuh);
//     two or one recurrences, which hold a slice of the state each (recurrence.cuh).
//
// A block with two recurrences does the least work for a head. If such blocks would leave the card
// idle, each slice is a task of its own, and two solvers take turns. The results are the same.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/gdn/hopper/recurrence.cuh"
#include "optimized/cuda/gdn/hopper/solver.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {
namespace {

constexpr int kWorkers = 3;  // Solvers and recurrences.
constexpr int kThreads = (1 + kWorkers) * kGroupThreads;
constexpr int kListThreads = 128;
constexpr int kCopierRegisters = 24;
constexpr int kSolverRegisters = 104;
constexpr int kRecurrenceRegisters = 192;

struct ScanPass {
  Direction direction;
  Role role;
};

struct ScanPlan {
  int32_t multiprocessors;
  int32_t least_recurrences;  // The list has room enough for these.
  int32_t pass_count;
  ScanPass passes[3];  // Each runs over every segment and head.
  uint32_t most_tasks;
  ListedTask* tasks;
  uint32_t* taken;  // Beyond each block's first.
};

template <class T>
struct ScanWork {
  CUtensorMap q, k, o;
  CUtensorMap sources[2];  // By Direction.
  Job<T> job;
  ScanPlan plan;
  bool keeps;  // Whether the states go out, with r or w.
};

// Two, unless the card would then wait for the longest segment. A step of one takes 0.6 of theirs.
SEAMCHECK_HOST_DEVICE int32_t recurrences_for_outputs(const Segments& segments, int64_t heads,
                                                      int64_t multiprocessors) {
  return 10 * multiprocessors * segments.most_chunks > 6 * kSlices * heads * segments.all_chunks
             ? 1
             : kSlices;
}

template <class T>
__device__ __forceinline__ int32_t recurrences_of(const Job<T>& job, const ScanPlan& plan) {
  return max(recurrences_for_outputs(job.segments(), job.value_heads, plan.multiprocessors),
             plan.least_recurrences);
}

// A thread for each place in the list. The longest segments come first.
template <class T>
__global__ void __launch_bounds__(kListThreads)
    list_tasks(const __grid_constant__ Job<T> job, const __grid_constant__ ScanPlan plan) {
  const uint32_t index = blockIdx.x * kListThreads + threadIdx.x;
  if (index > plan.most_tasks) return;
  if (index == 0) *plan.taken = 0;
  const int32_t recurrences = recurrences_of(job, plan);
  const uint32_t tasks_per_pass = kSlices / recurrences * job.value_heads;
  const uint32_t place = index / tasks_per_pass;
  const int32_t turn = place / plan.pass_count;
  if (turn >= job.segments().busy) {
    plan.tasks[index].is_end = true;
    return;
  }
  const ScanPass pass = plan.passes[place % plan.pass_count];
  const uint32_t segment = job.schedule ? job.schedule->longest_first[turn] : turn;
  const uint32_t first = segment * job.value_heads * kSlices;
  ScanTask task(job, pass.direction, pass.role, first + index % tasks_per_pass * recurrences);
  if (task.is_idle) task.chunks = 0;
  plan.tasks[index] = {task, pass.direction, false};
}

// Calls body(task) for each of the block's tasks. A whole warp calls, or one thread.
template <bool kWholeWarp, bool kOutputs, class Body>
__device__ __forceinline__ void for_each_task(ScanMemory<kOutputs>& memory, Body body) {
#pragma unroll 1
  for (uint32_t number = 0;; ++number) {
    memory.queue.wait_until_full(number);
    const ListedTask& task = memory.tasks[number % ScanMemory<kOutputs>::kTaskStages];
    if (kWholeWarp ? __any_sync(kAllLanes, task.is_end) : task.is_end) return;
    body(task);
    memory.queue.release(number);
  }
}

// This thread also takes the tasks, as it runs furthest ahead.
template <class T, bool kOutputs>
__device__ __forceinline__ void copy_inputs(const ScanWork<T>& work, ScanMemory<kOutputs>& memory) {
  uint32_t posted = 0;
  const auto post = [&](uint32_t index) {
    copy_bytes(&memory.tasks[posted % ScanMemory<kOutputs>::kTaskStages],
               work.plan.tasks + min(index, work.plan.most_tasks), sizeof(ListedTask),
               memory.queue.fill(posted, sizeof(ListedTask)));
    ++posted;
  };
  post(blockIdx.x);
  uint32_t step = 0;
  for_each_task<false>(memory, [&](const ListedTask& task) {
    const bool needs_queries = kOutputs || task.direction == kBackward;
    const int32_t key_head = task.head / work.job.group;
#pragma unroll 1
    for (int32_t i = 0; i < task.chunks; ++i, ++step) {
      const int stage = step % ScanMemory<kOutputs>::kStages;
      Barrier& done =
          memory.inputs.fill(step, sizeof(Gates) + (needs_queries ? 2 : 1) * sizeof(KeyTile));
      const Chunk chunk = task.chunk_at(work.job, kOutputs ? kForward : task.direction, i);
      copy_bytes(&memory.gates[stage], &work.job.gates(chunk.number, task.head), sizeof(Gates),
                 done);
      const Corner corner = corner_of(chunk, key_head);
      auto& keys = memory.keys[stage];
#pragma unroll
      for (int column = 0; column < kDim; column += kPanelColumns) {
        const uint32_t panel = shared_address(&keys) + keys.offset(0, column);
        copy_panel(panel, work.k, column, corner, done);
        if (needs_queries) copy_panel(panel + keys.offset(kChunk, 0), work.q, column, corner, done);
      }
    }
    post(gridDim.x + atomicAdd(work.plan.taken, 1));
  });
}

template <class T, bool kOutputs>
__device__ __forceinline__ void copy_sources(const ScanWork<T>& work, ScanMemory<kOutputs>& memory,
                                             int recurrences) {
  uint32_t step = 0;
  for_each_task<false>(memory, [&](const ListedTask& task) {
    const Direction direction = kOutputs ? kForward : task.direction;
    const bool is_zero = task.role == Role::factor || !work.job.source(direction).present();
#pragma unroll 1
    for (int32_t i = 0; i < task.chunks; ++i, ++step) {
      Corner corner = corner_of(task.chunk_at(work.job, direction, i), task.head);
      if (is_zero) corner = {-kChunk, 0, 0, 0};
#pragma unroll 1
      for (int recurrence = 0; recurrence < recurrences; ++recurrence) {
        Barrier& done = memory.barriers[recurrence].sources.fill(step, sizeof(SliceTile));
        const SliceTile& to =
            memory.recurrences[recurrence].sources[step % RecurrenceMemory::kStages];
        copy_panel(shared_address(&to), work.sources[direction], (task.slice + recurrence) * kSlice,
                   corner, done);
      }
    }
  });
}

// A whole warp calls, since it stores a short chunk's rows itself.
template <class T>
__device__ __forceinline__ void copy_outputs(const ScanWork<T>& work, ScanMemory<true>& memory,
                                             int recurrence) {
  const SliceTile& tile = memory.recurrences[recurrence].result;
  Handover<1>& result = memory.barriers[recurrence].result;
  uint32_t step = 0;
  for_each_task<true>(memory, [&](const ScanTask& task) {
#pragma unroll 1
    for (int32_t i = 0; i < task.chunks; ++i, ++step) {
      const int column = (task.slice + recurrence) * kSlice;
      const Chunk chunk = task.chunk_at(work.job, kForward, i);
      const int skipped = skipped_rows(chunk);
      result.wait_until_full(step);
      if (skipped > 0) {
        T* rows = chunk.at<T>(work.job.o, -skipped, task.head) + column;
#pragma unroll 1
        for (int vector = skipped * kVectorsPerLine + lane_index(); vector < kVectorsPerPanel;
             vector += kWarpSize) {
          T* row = rows + vector / kVectorsPerLine * work.job.o.token_stride;
          *reinterpret_cast<uint4*>(row + column_of_vector(vector)) = vector_at(tile, vector);
        }
      } else if (lane_index() == 0) {
        store_tile(work.o, column, corner_of(chunk, task.head), tile);
        wait_until_stores_are_read();
      }
      __syncwarp();
      result.release(step);
    }
  });
}

template <class T>
__device__ __forceinline__ void copy_states(const Job<T>& job, ScanMemory<false>& memory,
                                            int recurrence) {
  RecurrenceBarriers& barriers = memory.barriers[recurrence];
  uint32_t step = 0;
  const auto send = [&](Handover<1>& handover, Square<T>& to, const auto& tile) {
    handover.wait_until_full(step);
    store_bytes(&to, tile);
    wait_until_stores_are_read();
    handover.release(step);
  };
  for_each_task<false>(memory, [&](const ListedTask& task) {
    const ScanScratch<T>& scratch = job.scans[task.direction];
#pragma unroll 1
    for (int32_t i = 0; i < task.chunks; ++i, ++step) {
      const int32_t number = task.chunk_at(job, task.direction, i).number;
      send(barriers.state, scratch.states(number, task.head, recurrence * kSlices),
           memory.leaving_state(recurrence));
      send(barriers.result, scratch.solved(number, task.head, recurrence),
           memory.recurrences[recurrence].result);
    }
  });
}

template <class T, bool kOutputs>
__device__ __forceinline__ void copy(const ScanWork<T>& work, ScanMemory<kOutputs>& memory,
                                     int recurrences) {
  const int warp = group_warp();
  if (warp >= recurrences) {
    if (!elect_one_lane()) return;
    if (warp == kSlices) copy_inputs(work, memory);
    if (warp == kSlices + 1) copy_sources(work, memory, recurrences);
  } else if constexpr (kOutputs) {
    copy_outputs(work, memory, warp);
  } else if (work.keeps && elect_one_lane()) {
    copy_states(work.job, memory, warp);
  }
}

template <class T, bool kOutputs>
__global__ void __launch_bounds__(kThreads, 1)
    scan_segments(const __grid_constant__ ScanWork<T> work) {
  auto& memory = shared_as<ScanMemory<kOutputs>>();
  const Job<T>& job = work.job;
  const int recurrences =
      kOutputs ? __shfl_sync(kAllLanes, recurrences_of(job, work.plan), 0) : kSlices;
  const bool keeps = !kOutputs && work.keeps;
  if (threadIdx.x == 0) {
    constexpr int kLoaders = 2;
    constexpr int kSenders = kOutputs ? kWarpSize : 1;  // For each recurrence.
    memory.queue.initialize(
        1, kWorkers * kGroupThreads + kLoaders + (kOutputs || keeps ? recurrences * kSenders : 0));
    memory.inputs.initialize(1, (recurrences + 1) * kGroupThreads);
    memory.solutions.initialize(kGroupThreads, 1);
    for (RecurrenceBarriers& barriers : memory.barriers) {
      barriers.sources.initialize(1, kGroupThreads);
      barriers.result.initialize(kGroupThreads, kSenders);
      barriers.state.initialize(kGroupThreads, 1);
    }
  }
  // The solvers write only one triangle of each tile.
  for (uint32_t i = threadIdx.x; i < sizeof memory.solved / sizeof(uint4); i += kThreads) {
    reinterpret_cast<uint4*>(memory.solved)[i] = {};
  }
  fence_async_proxy();
  __syncthreads();

  const auto for_each_scan = [&](auto body) {
    for_each_task<true>(memory, [&](const ListedTask& task) {
      if (__any_sync(kAllLanes, task.is_idle)) return;
      if constexpr (!kOutputs) {
        if (__any_sync(kAllLanes, task.direction == kBackward)) {
          return body(task, std::integral_constant<Direction, kBackward>{});
        }
      }
      body(task, std::integral_constant<Direction, kForward>{});
    });
  };
  const int worker = group_index() - 1;
  if (worker < 0) {
    shrink_registers<kCopierRegisters>();
    copy(work, memory, recurrences);
  } else if (worker < recurrences) {
    grow_registers<kRecurrenceRegisters>();
    uint32_t step = 0;
    for_each_scan([&](const ScanTask& task, auto way) {
      Recurrence<T, decltype(way)::value, kOutputs>(job, task, memory, worker, keeps).run(step);
    });
  } else {
    shrink_registers<kSolverRegisters>();
    uint32_t step = worker - recurrences;
    uint32_t end = 0;
    for_each_scan([&](const ScanTask& task, auto way) {
      Solver<T, decltype(way)::value, kOutputs> solver(memory, worker - recurrences);
      end += __shfl_sync(kAllLanes, task.chunks, 0);
#pragma unroll 1
      for (; step < end; step += kWorkers - recurrences) solver.solve(step);
    });
  }
}

}  // namespace

template <class T>
void scan(const Job<T>& job, Goal goal, Context& context) {
  const Context::Scope scope(context);
  ScanPlan plan{};
  plan.multiprocessors = multiprocessor_count();
  const Role role = goal == Goal::summaries ? Role::offset : Role::whole;
  for (const Direction direction : {kBackward, kForward}) {
    if (job.scans[direction].runs) plan.passes[plan.pass_count++] = ScanPass{direction, role};
  }
  if (goal == Goal::summaries) plan.passes[plan.pass_count++] = {kForward, Role::factor};
  plan.least_recurrences =
      goal == Goal::outputs
          ? recurrences_for_outputs(job.most_segments, job.value_heads, plan.multiprocessors)
          : kSlices;
  plan.most_tasks = job.most_segments.count * plan.pass_count * job.value_heads *
                    (kSlices / plan.least_recurrences);
  plan.tasks = context.take<ListedTask>(plan.most_tasks + 1);
  plan.taken = context.take<uint32_t>(1);
  if (context.sizing()) return;

  const auto map = [&](const View& view) {
    return map_panels(view.present() ? view : job.k, kChunk);
  };
  const bool keeps = goal == Goal::states && job.scans[kForward].states;
  const ScanWork<T> work{map(job.q), map(job.k), map(job.o), {map(job.v), map(job.d_o)},
                         job,        plan,       keeps};
  launch(list_tasks<T>, {plan.most_tasks / kListThreads + 1, kListThreads}, context, job, plan);
  static_assert(sizeof(ScanMemory<true>) <= kSharedBytes);
  const int64_t blocks = std::min<int64_t>(plan.most_tasks, plan.multiprocessors);
  launch(goal == Goal::outputs ? scan_segments<T, true> : scan_segments<T, false>,
         {blocks, kThreads, sizeof(ScanMemory<true>)}, context, work);
}

template void scan(const Job<bf16>&, Goal, Context&);
template void scan(const Job<fp16>&, Goal, Context&);

}  // namespace seamcheck::optimized::cuda::gdn::fused
