// What the warps of a scan's block hand to each other. scan.cu describes their roles.
#pragma once

#include "optimized/cuda/gdn/hopper/homes.cuh"
#include "optimized/cuda/gdn/scan_task.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

// One segment and head in one direction. A block's list of them ends with a mark.
struct ListedTask : ScanTask {
  Direction direction;
  bool is_end;
  int32_t key_head;
  HomeOfHead home;

  // The place_of_state() of the state that a step starts from.
  template <class T>
  __device__ __forceinline__ int32_t kept_place(const Job<T>& job, int32_t step) const {
    const int32_t edge = first_chunk + (direction == kForward ? step : chunks - step);
    return place_of_state(job, direction, piece, index, edge * kChunk);
  }
};

// What a step multiplies by. The arrays are by token.
template <bool kOutputs>
struct alignas(16) StepFactors {
  float through_k[kChunk];  // For the product of the state and K.
  float through_q[kChunk];  // For that of the state and Q, or going back of dO and Q.
  float shares[kChunk];     // How much of r or w a token adds to the state.
  float whole_decay, gain;
  bool keeps_state;
  alignas(16) float beta[kOutputs ? kChunk : 1];
};

template <bool kOutputs>
struct ScanMemory {
  static constexpr int kStages = 3;
  static constexpr int kValueStages = kOutputs ? 4 : 3;
  static constexpr int kTaskStages = 3;

  struct Inputs {
    KeyTile k, q;
    SliceTile inverse;  // It arrives with P^T in its upper triangle.
    SliceTile scores;   // P^T.
  };

  Inputs inputs[kStages];
  // By recurrence: v or dO, and then o, r or w in its place.
  SliceTile values[kSlices][kValueStages];
  std::conditional_t<kOutputs, char, KeyTile> leaving_states[kSlices];
  StepFactors<kOutputs> factors[kStages];
  ListedTask tasks[kTaskStages];

  Handover<kTaskStages> queue;
  Barrier wants_task;
  Handover<kStages> copied;  // `inputs`. Releasing them releases `factors` too.
  Handover<kValueStages> values_ready;
  Barrier ready[kStages];  // All that a step reads.
  Barrier results_ready[kSlices][kValueStages];
  Handover<1> states_ready[kSlices];

  __device__ __forceinline__ void wait_until_ready(uint32_t step) {
    ready[step % kStages].wait(step / kStages % 2);
  }

  // Calls body(task) for each of the block's tasks. A whole warp calls, or one thread.
  template <bool kWholeWarp, class Body>
  __device__ __forceinline__ void for_each_task(Body body) {
#pragma unroll 1
    for (uint32_t number = 0;; ++number) {
      queue.wait_until_full(number);
      const ListedTask& task = tasks[number % kTaskStages];
      if (kWholeWarp ? __any_sync(kAllLanes, task.is_end) : task.is_end) return;
      body(task);
      queue.release(number);
    }
  }
};

}  // namespace seamcheck::optimized::cuda::gdn::fused
