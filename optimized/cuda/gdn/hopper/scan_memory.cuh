// What the warps of a scan's block hand to each other.
#pragma once

#include "optimized/cuda/gdn/hopper/homes.cuh"
#include "optimized/cuda/gdn/scan_task.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

// One segment and head in one direction. A block's list of them ends with a mark.
struct ListedTask : ScanTask {
  Direction direction;
  bool is_mark;
  int32_t key_head;
  HomeOfHead home;
  // Where the state comes from and goes, unless the task finds M. Either may be null.
  const float* start;
  float* end;

  __device__ bool is_end() const { return is_mark; }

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

  WorkQueue<ListedTask, kTaskStages> tasks;
  Barrier wants_task;
  Handover<kStages> copied;  // `inputs`. Releasing them releases `factors` too.
  Handover<kValueStages> values_ready;
  Barrier ready[kStages];  // All that a step reads.
  Barrier results_ready[kSlices][kValueStages];
  Handover<1> states_ready[kSlices];

  __device__ __forceinline__ void wait_until_ready(uint32_t step) {
    ready[step % kStages].wait(step / kStages % 2);
  }
};

}  // namespace seamcheck::optimized::cuda::gdn::fused
