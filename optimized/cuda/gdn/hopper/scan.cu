// The scans on Hopper. A task is one segment of one value head. A block stays on its multiprocessor
// and takes one task after another, so that its pipeline stays full. Two warpgroups hold a slice of
// the state each (recurrence.cuh), and eight more warps serve them (scan_helpers.cuh).
//
// If such blocks would leave the card idle, each slice is a task of its own, and one of the
// warpgroups rests. The results are the same.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/gdn/hopper/recurrence.cuh"
#include "optimized/cuda/gdn/hopper/scan_helpers.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {
namespace {

constexpr int kHelperGroups = 2;
constexpr int kThreads = (kHelperGroups + kSlices) * kGroupThreads;
template <bool kOutputs>
constexpr int kRecurrenceRegisters = kOutputs ? 216 : 208;

// Two, unless the card would then wait for the longest segment. A step of one takes 0.6 of theirs.
SEAMCHECK_HOST_DEVICE int32_t recurrences_for_outputs(const Segments& segments, int64_t heads,
                                                      int64_t multiprocessors) {
  return 10 * multiprocessors * segments.most_chunks > 6 * kSlices * heads * segments.all_chunks
             ? 1
             : kSlices;
}

template <bool kOutputs>
__device__ __forceinline__ void initialize(ScanMemory<kOutputs>& memory, int recurrences) {
  if (threadIdx.x == 0) {
    constexpr int kLoaders = 1;
    const int senders = recurrences * kWarpSize;
    const int recurrence_threads = recurrences * kGroupThreads;
    memory.tasks.initialize(1,
                            recurrence_threads + kLoaders + senders + kSplitters + 2 * kWarpSize);
    memory.wants_task.initialize(1);
    memory.copied.initialize(1, recurrence_threads);
    memory.values_ready.initialize(1, senders);
    for (Barrier& barrier : memory.ready) barrier.initialize(kSplitters + kWarpSize);
    for (int recurrence = 0; recurrence < kSlices; ++recurrence) {
      for (Barrier& barrier : memory.results_ready[recurrence]) barrier.initialize(kGroupThreads);
      memory.states_ready[recurrence].initialize(kGroupThreads, 1);
    }
  }
  // Only their upper triangles are written again.
  for (auto& inputs : memory.inputs) reinterpret_cast<uint4*>(&inputs.scores)[threadIdx.x] = {};
  static_assert(kThreads == kVectorsPerPanel);
  fence_async_proxy();
  __syncthreads();
}

template <class T, bool kOutputs>
__global__ void __launch_bounds__(kThreads, 1)
    scan_segments(const __grid_constant__ ScanWork<T> work) {
  auto& memory = shared_as<ScanMemory<kOutputs>>();
  const Job<T>& job = work.job;
  const int recurrences = __shfl_sync(
      kAllLanes,
      kOutputs ? recurrences_for_outputs(job.segments(), job.value_heads, work.multiprocessors)
               : kSlices,
      0);
  initialize(memory, recurrences);

  const int recurrence = group_index() - kHelperGroups;
  if (recurrence < 0) {
    shrink_registers<256 - kRecurrenceRegisters<kOutputs>>();
    ScanHelpers<T, kOutputs> helpers(work, memory, recurrences);
    const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
    if (warp < 2) {
      helpers.split_tiles();
    } else if (warp < 4) {
      helpers.find_factors(warp % 2);
    } else if (warp >= 6) {
      if (warp % 2 < recurrences) helpers.send_results(warp % 2);
    } else if (elect_one_lane()) {
      if (warp == 4) helpers.copy_inputs();
      if (warp == 5) helpers.list_tasks();
    }
  } else {
    grow_registers<kRecurrenceRegisters<kOutputs>>();
    if (recurrence >= recurrences) return;
    RecurrenceCounts counts;
    const Turns turns(recurrence, kOutputs && recurrences == kSlices);
    memory.tasks.template for_each<true>([&](const ListedTask& task, uint32_t /*number*/) {
      if (__any_sync(kAllLanes, task.is_idle)) return;
      if constexpr (!kOutputs) {
        if (__any_sync(kAllLanes, task.direction == kBackward)) {
          return Recurrence<T, kBackward, kOutputs>(job, task, memory, recurrence, counts, turns)
              .run();
        }
      }
      Recurrence<T, kForward, kOutputs>(job, task, memory, recurrence, counts, turns).run();
    });
  }
}

}  // namespace

template <class T>
void scan(const Job<T>& job, Goal goal, Context& context) {
  if (context.sizing()) return;
  ScanWork<T> work{map_chunks(job.q),
                   map_chunks(job.k),
                   map_chunks(job.o),
                   {map_chunks(job.v), map_chunks(job.d_o)},
                   HomeMaps(job.homes),
                   job,
                   goal,
                   goal == Goal::states && job.dq.present(),
                   multiprocessor_count()};
  const Role role = goal == Goal::summaries ? Role::offset : Role::whole;
  for (const Direction direction : {kBackward, kForward}) {
    if (job.scans[direction].runs) work.passes[work.pass_count++] = ScanPass{direction, role};
  }
  if (goal == Goal::summaries) work.passes[work.pass_count++] = {kForward, Role::factor};
  const int64_t most_tasks =
      int64_t{job.most_segments.count} * work.pass_count * job.value_heads * kSlices;
  static_assert(sizeof(ScanMemory<true>) <= kSharedBytes &&
                sizeof(ScanMemory<false>) <= kSharedBytes);
  launch(goal == Goal::outputs ? scan_segments<T, true> : scan_segments<T, false>,
         {std::min<int64_t>(most_tasks, work.multiprocessors), kThreads, kSharedBytes}, context,
         work);
}

template void scan(const Job<bf16>&, Goal, Context&);
template void scan(const Job<fp16>&, Goal, Context&);

}  // namespace seamcheck::optimized::cuda::gdn::fused
