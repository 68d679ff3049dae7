// What the backward kernel is given, and its shared memory.
#pragma once

#include "seamcheck/optimized/cuda/attention/hopper/schedule.cuh"
#include "seamcheck/optimized/cuda/attention/hopper/sums.cuh"

namespace seamcheck::optimized::cuda::hopper {

constexpr int kGroups = 2;

// The barriers of a ring of buffers that one or both warpgroups store, and both then read.
template <int kStages>
struct Relay : Ring<kStages, Arrival::every_thread> {
  __device__ __forceinline__ void initialize(int storing_groups) {
    for (int stage = 0; stage < kStages; ++stage) {
      this->full[stage].initialize(storing_groups * kGroupThreads);
      this->empty[stage].initialize(kGroups * kGroupThreads);
    }
  }
  __device__ __forceinline__ void wait_for_room(Turn<kStages> turn) {
    this->empty[turn.stage].wait(turn.parity ^ 1);
  }
  __device__ __forceinline__ void publish(Turn<kStages> turn) {
    publish_shared();
    this->full[turn.stage].arrive();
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
  Desk desk;
  Ring<kStages, Arrival::every_thread> ring;
  Relay<kStages> score_ring;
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
