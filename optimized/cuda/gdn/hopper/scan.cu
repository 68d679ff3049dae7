// The scans on Hopper. A block walks one segment of one value head with four warpgroups:
//
//     a copier, whose warps drive the copy engine;
//     one or two solvers, which find P and the inverse a chunk or two ahead (solver.cuh);
//     two or one recurrences, which hold a slice of the state each (recurrence.cuh).
//
// A block with two recurrences does the least work for a head. If such blocks would leave the card
// idle, each slice gets a block of its own, whose two solvers take turns. The results are the same.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/gdn/hopper/recurrence.cuh"
#include "optimized/cuda/gdn/hopper/solver.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {
namespace {

constexpr int kWorkers = 3;  // Solvers and recurrences.
constexpr int kThreads = (1 + kWorkers) * kGroupThreads;
constexpr int kCopierRegisters = 24;
constexpr int kSolverRegisters = 104;
constexpr int kRecurrenceRegisters = 192;

struct ScanPass {
  Direction direction;
  Role role;
};

template <class T>
struct ScanWork {
  CUtensorMap q, k, o;
  CUtensorMap sources[2];  // By Direction.
  Job<T> job;
  int32_t multiprocessors;
  int32_t least_recurrences;  // The grid has blocks enough for these.
  int32_t pass_count;
  ScanPass passes[3];  // Each runs over every segment and head.
};

// Two, unless the card would then wait for the longest segment. A step of one takes 0.6 of theirs.
SEAMCHECK_HOST_DEVICE int32_t recurrences_for_outputs(const Segments& segments, int64_t heads,
                                                      int64_t multiprocessors) {
  return 10 * multiprocessors * segments.most_chunks > 6 * kSlices * heads * segments.all_chunks
             ? 1
             : kSlices;
}

template <class T, bool kOutputs>
__device__ __forceinline__ void copy_inputs(const ScanWork<T>& work, ScanMemory<kOutputs>& memory,
                                            Direction direction) {
  const ScanTask& task = memory.task;
  const bool needs_queries = kOutputs || direction == kBackward;
  const int32_t key_head = task.head / work.job.group;
#pragma unroll 1
  for (int32_t step = 0; step < task.chunks; ++step) {
    const Chunk chunk = task.chunk_at(work.job, direction, step);
    const int stage = step % ScanMemory<kOutputs>::kStages;
    Barrier& done =
        memory.inputs.fill(step, sizeof(Gates) + (needs_queries ? 2 : 1) * sizeof(KeyTile));
    Corner corner = corner_of(chunk, key_head);
    auto& keys = memory.keys[stage];
#pragma unroll
    for (int column = 0; column < kDim; column += kPanelColumns) {
      const uint32_t panel = shared_address(&keys) + keys.offset(0, column);
      copy_panel(panel, work.k, column, corner, done);
      if (needs_queries) copy_panel(panel + keys.offset(kChunk, 0), work.q, column, corner, done);
    }
    copy_bytes(&memory.gates[stage], &work.job.gates(chunk.number, task.head), sizeof(Gates), done);
  }
}

template <class T, bool kOutputs>
__device__ __forceinline__ void copy_sources(const ScanWork<T>& work, ScanMemory<kOutputs>& memory,
                                             Direction direction, int recurrences) {
  const ScanTask& task = memory.task;
  const bool is_zero = task.role == Role::factor || !work.job.source(direction).present();
#pragma unroll 1
  for (int32_t step = 0; step < task.chunks; ++step) {
    Corner corner = corner_of(task.chunk_at(work.job, direction, step), task.head);
    if (is_zero) corner = {-kChunk, 0, 0, 0};
#pragma unroll 1
    for (int recurrence = 0; recurrence < recurrences; ++recurrence) {
      Barrier& done = memory.barriers[recurrence].sources.fill(step, sizeof(SliceTile));
      copy_panel(
          shared_address(&memory.recurrences[recurrence].sources[step % RecurrenceMemory::kStages]),
          work.sources[direction], (task.slice + recurrence) * kSlice, corner, done);
    }
  }
}

// A whole warp calls, since it stores a short chunk's rows itself.
template <class T>
__device__ __forceinline__ void copy_outputs(const ScanWork<T>& work, ScanMemory<true>& memory,
                                             int recurrence) {
  const ScanTask& task = memory.task;
  const SliceTile& tile = memory.recurrences[recurrence].result;
  Handover<1>& result = memory.barriers[recurrence].result;
  const int column = (task.slice + recurrence) * kSlice;
#pragma unroll 1
  for (int32_t step = 0; step < task.chunks; ++step) {
    const Chunk chunk = task.chunk_at(work.job, kForward, step);
    const int skipped = skipped_rows(chunk);
    if (skipped > 0) {
      result.wait_until_full(step);
      T* rows = chunk.at<T>(work.job.o, -skipped, task.head) + column;
#pragma unroll 1
      for (int i = skipped * kVectorsPerLine + lane_index(); i < kVectorsPerPanel; i += kWarpSize) {
        T* to = rows + i / kVectorsPerLine * work.job.o.token_stride + column_of_vector(i);
        *reinterpret_cast<uint4*>(to) = vector_at(tile, i);
      }
      return;  // Only the last chunk is short.
    }
    if (lane_index() == 0) {
      result.wait_until_full(step);
      store_tile(work.o, column, corner_of(chunk, task.head), tile);
      wait_until_stores_are_read();
      result.release(step);
    }
    __syncwarp();
  }
}

template <class T>
__device__ __forceinline__ void copy_states(const Job<T>& job, ScanMemory<false>& memory,
                                            Direction direction, int recurrence) {
  const ScanTask& task = memory.task;
  const ScanScratch<T>& scratch = job.scans[direction];
  RecurrenceBarriers& barriers = memory.barriers[recurrence];
  const auto send = [](Handover<1>& handover, int32_t step, Square<T>& to, const auto& tile) {
    handover.wait_until_full(step);
    store_bytes(&to, tile);
    wait_until_stores_are_read();
    handover.release(step);
  };
#pragma unroll 1
  for (int32_t step = 0; step < task.chunks; ++step) {
    const int32_t number = task.chunk_at(job, direction, step).number;
    send(barriers.state, step, scratch.states(number, task.head, recurrence * kSlices),
         memory.leaving_state(recurrence));
    send(barriers.result, step, scratch.solved(number, task.head, recurrence),
         memory.recurrences[recurrence].result);
  }
}

template <class T, bool kOutputs>
__device__ __forceinline__ void copy(const ScanWork<T>& work, ScanMemory<kOutputs>& memory,
                                     Direction direction, int recurrences, bool keeps) {
  const int warp = group_warp();
  if (warp >= recurrences) {
    if (warp == kSlices && lane_index() == 0) copy_inputs(work, memory, direction);
    if (warp == kSlices + 1 && lane_index() == 0)
      copy_sources(work, memory, direction, recurrences);
  } else if constexpr (kOutputs) {
    copy_outputs(work, memory, warp);
  } else if (keeps && lane_index() == 0) {
    copy_states(work.job, memory, direction, warp);
  }
}

template <class T, bool kOutputs>
__global__ void __launch_bounds__(kThreads, 1)
    scan_segments(const __grid_constant__ ScanWork<T> work) {
  auto& memory = shared_as<ScanMemory<kOutputs>>();
  const Job<T>& job = work.job;
  const Segments segments = job.segments();
  const int wanted = recurrences_for_outputs(segments, job.value_heads, work.multiprocessors);
  const int recurrences =
      kOutputs ? __shfl_sync(kAllLanes, max(wanted, work.least_recurrences), 0) : kSlices;
  const uint32_t blocks_per_head = kSlices / recurrences;
  const uint32_t blocks_per_pass = blocks_per_head * job.value_heads;
  const uint32_t place = blockIdx.x / blocks_per_pass;
  const int32_t turn = place / work.pass_count;
  if (turn >= __shfl_sync(kAllLanes, segments.busy, 0)) return;
  const ScanPass own =
      kOutputs ? ScanPass{kForward, Role::whole} : work.passes[place % work.pass_count];
  if (threadIdx.x == 0) {
    const uint32_t segment = job.schedule ? job.schedule->longest_first[turn] : turn;
    const uint32_t first = segment * job.value_heads * kSlices;
    memory.task =
        ScanTask(job, own.direction, own.role, first + blockIdx.x % blocks_per_pass * recurrences);
    memory.inputs.initialize(1, (recurrences + 1) * kGroupThreads);
    memory.solutions.initialize(kGroupThreads, 1);
    for (RecurrenceBarriers& barriers : memory.barriers) {
      barriers.sources.initialize(1, kGroupThreads);
      barriers.result.initialize(kGroupThreads, 1);
      barriers.state.initialize(kGroupThreads, 1);
    }
  }
  // The solvers write only one triangle of each tile.
  for (uint32_t i = threadIdx.x; i < sizeof memory.solved / sizeof(uint4); i += kThreads) {
    reinterpret_cast<uint4*>(memory.solved)[i] = {};
  }
  fence_async_proxy();
  __syncthreads();
  if (memory.task.is_idle) return;

  const uint32_t steps = __shfl_sync(kAllLanes, memory.task.chunks, 0);
  const bool keeps = !kOutputs && own.role == Role::whole && job.scans[own.direction].states;
  const auto in_direction = [&](auto body) {
    if constexpr (!kOutputs) {
      if (own.direction == kBackward) return body(std::integral_constant<Direction, kBackward>{});
    }
    body(std::integral_constant<Direction, kForward>{});
  };
  const int worker = group_index() - 1;
  if (worker < 0) {
    shrink_registers<kCopierRegisters>();
    copy(work, memory, own.direction, recurrences, keeps);
  } else if (worker < recurrences) {
    grow_registers<kRecurrenceRegisters>();
    in_direction([&](auto way) {
      Recurrence<T, decltype(way)::value, kOutputs>(job, memory, worker, keeps).run(steps);
    });
  } else {
    shrink_registers<kSolverRegisters>();
    in_direction([&](auto way) {
      Solver<T, decltype(way)::value, kOutputs> solver(memory, worker - recurrences);
#pragma unroll 1
      for (uint32_t step = worker - recurrences; step < steps; step += kWorkers - recurrences) {
        solver.solve(step);
      }
    });
  }
}

}  // namespace

template <class T>
void scan(const Job<T>& job, Goal goal, Context& context) {
  if (context.sizing()) return;
  const auto map = [&](const View& view) {
    return map_panels(view.present() ? view : job.k, kChunk);
  };
  ScanWork<T> work{map(job.q), map(job.k), map(job.o), {map(job.v), map(job.d_o)}, job};
  work.multiprocessors = multiprocessor_count();

  const Role role = goal == Goal::summaries ? Role::offset : Role::whole;
  for (const Direction direction : {kBackward, kForward}) {
    if (job.scans[direction].runs) work.passes[work.pass_count++] = ScanPass{direction, role};
  }
  if (goal == Goal::summaries) work.passes[work.pass_count++] = {kForward, Role::factor};
  work.least_recurrences =
      goal == Goal::outputs
          ? recurrences_for_outputs(job.most_segments, job.value_heads, work.multiprocessors)
          : kSlices;

  const int64_t blocks = int64_t{job.most_segments.count} * work.pass_count * job.value_heads *
                         (kSlices / work.least_recurrences);
  static_assert(sizeof(ScanMemory<true>) <= kSharedBytes);
  launch(goal == Goal::outputs ? scan_segments<T, true> : scan_segments<T, false>,
         {blocks, kThreads, sizeof(ScanMemory<true>)}, context, work);
}

template void scan(const Job<bf16>&, Goal, Context&);
template void scan(const Job<fp16>&, Goal, Context&);

}  // namespace seamcheck::optimized::cuda::gdn::fused
