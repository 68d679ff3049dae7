// What the backward kernel is given, and its shared memory.
#pragma once

#include "optimized/cuda/attention/hopper/schedule.cuh"
#include "optimized/cuda/attention/hopper/sums.cuh"

namespace seamcheck::optimized::cuda::hopper {

constexpr int kGroups = 2;

// The barriers of a pipeline of buffers that one or both warpgroups store, and both then read.
template <int kStages>
struct Relay : Pipeline<kStages, Arrival::every_thread> {
  __device__ __forceinline__ void initialize(int storing_groups) {
    for (int stage = 0; stage < kStages; ++stage) {
      this->full[stage].initialize(storing_groups * kGroupThreads);
      this->empty[stage].initialize(kGroups * kGroupThreads);
    }
  }
  __device__ __forceinline__ void wait_for_room(PipelineState<kStages> pipe_state) {
    this->empty[pipe_state.stage].wait(pipe_state.parity ^ 1);
  }
  __device__ __forceinline__ void publish(PipelineState<kStages> pipe_state) {
    fence_async_proxy();
    this->full[pipe_state.stage].arrive();
  }
};

template <int kDim>
struct BackwardMemory {
  static constexpr bool kSharesKeys = kDim == 256;
  static constexpr int kKeys = kSharesKeys ? kGroupRows : kGroups * kGroupRows;
  static constexpr int kQueries = kDim == 64 ? 128 : 64;
  static constexpr int kStages = kDim == 128 ? 3 : 2;

  Panels<kKeys, kDim> k, v;
  Panels<kQueries, kDim> q[kStages], d_o[kStages];
  Panels<kKeys, kQueries> d_scores[kStages];
  // With shared keys, P^T on its way to the other warpgroup.
  float4 passing[kSharesKeys ? Sums::kBlockQuads : 1];
  TileStatistics<kQueries> statistics[kStages];
  WorkTileQueue queue;
  Pipeline<kStages, Arrival::every_thread> pipeline;
  Relay<kStages> score_pipeline;
};

struct KeyGradient {
  View view;
  Sums sums;  // Without any, a job's result is final.
  Blend blend;
};

struct BackwardWork {
  CUtensorMap q, k, v, d_o;
  Schedule schedule;
  const float* statistics;
  Sums dq;
  KeyGradient dk, dv;
  float scale_log2;
};

}  // namespace seamcheck::optimized::cuda::hopper
