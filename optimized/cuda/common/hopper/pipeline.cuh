// Pipelines of buffers in shared memory, from the producer that loads them to the warps that
// compute.
#pragma once

#include "optimized/cuda/common/hopper/tiles.cuh"

namespace seamcheck::optimized::cuda::hopper {

constexpr std::size_t kSharedBytes = std::size_t{227} * 1024;

// A place in a pipeline of buffers. Each thread keeps its own.
template <int kStages>
struct PipelineState {
  uint32_t stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1;
  }
  __device__ __forceinline__ PipelineState previous() const {
    return stage > 0 ? PipelineState{stage - 1, parity} : PipelineState{kStages - 1, parity ^ 1};
  }
};

// Who tells the producer that a warp has finished with a buffer. Either is correct, but racecheck
// credits ordinary loads and stores only to the thread that arrives.
enum class Arrival { first_lane, every_thread };

// The barriers of a pipeline of buffers, which the producer fills and all computing warps read.
template <int kStages, Arrival kArrival = Arrival::first_lane>
struct Pipeline {
  static constexpr bool kEveryThread = kArrival == Arrival::every_thread;

  Barrier full[kStages];
  Barrier empty[kStages];

  __device__ __forceinline__ void initialize(int groups, int other_threads = 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].initialize(1);
      empty[stage].initialize(groups * (kEveryThread ? kGroupThreads : kGroupWarps) +
                              other_threads);
    }
  }
  __device__ __forceinline__ Barrier& fill(PipelineState<kStages> pipe_state, uint32_t bytes) {
    empty[pipe_state.stage].wait(pipe_state.parity ^ 1);
    full[pipe_state.stage].arrive_expecting(bytes);
    return full[pipe_state.stage];
  }
  __device__ __forceinline__ void wait(PipelineState<kStages> pipe_state) {
    full[pipe_state.stage].wait(pipe_state.parity);
  }
  __device__ __forceinline__ void release(PipelineState<kStages> pipe_state) {
    if constexpr (!kEveryThread) __syncwarp();
    if (kEveryThread || lane_index() == 0) empty[pipe_state.stage].arrive();
  }
};

// The whole warp calls. Unlike a test of the lane's number, this tells the compiler that one thread
// runs on, so it puts no loop around each copy.
__device__ __forceinline__ bool elect_one_lane() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.b32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected != 0;
}

// The first warpgroup gives its registers to the `kGroups` that compute. One thread of each of its
// warps calls produce(warp).
template <int kGroups, class Produce, class Compute>
__device__ __forceinline__ void split_roles(Produce produce, Compute compute) {
  fence_async_proxy();
  __syncthreads();
  const int group = group_index();
  if (group == 0) {
    shrink_registers<kGroups == 2 ? 24 : 32>();
    const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
    if (elect_one_lane()) produce(warp);
  } else {
    grow_registers<kGroups == 2 ? 240 : 160>();
    compute(group - 1);
  }
}

}  // namespace seamcheck::optimized::cuda::hopper
