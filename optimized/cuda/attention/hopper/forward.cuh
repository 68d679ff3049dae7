// What the forward kernel is given, and its shared memory.
#pragma once

#include "optimized/cuda/attention/hopper/schedule.cuh"

namespace seamcheck::optimized::cuda::hopper {

template <int kDim, int kDimV>
struct ForwardMemory {
  static constexpr int kGroups = kDim <= 96 ? 3 : 2;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kQueries = kGroups * kGroupRows;
  static constexpr int kKeys = kDim == 256 ? 80 : kDim == 96 ? 96 : 128;
  static constexpr int kStages = kDim == 64 ? 4 : 2;
  static constexpr int kJobStages = kDim <= 128 ? 2 : 1;
  static constexpr int kSums = kDimV / 2;  // Of each thread.
  // Queries in registers free their only buffer for the next job.
  static constexpr bool kHoldsQueries = kDim == 192;
  static constexpr int kQueryFragments = kDim / 16;
  // Of a thread's exponentials in a step, those that run beside its own weighted sum. At 128 that
  // slows short jobs.
  template <int kBlocks>
  static constexpr int kEarlyWeights = kDim == 64 ? 12 : (kDim == 128 && kBlocks > 1 ? 32 : 0);
  static constexpr bool kPairs = kDim >= 128;  // Below that, pairs of blocks gain nothing.
  // Whether a job's queries come while the last job still runs.
  static constexpr bool kQueriesAhead = kJobStages > 1 || kHoldsQueries;

  Panels<kQueries, kDim> q[kJobStages];
  Panels<kKeys, kDim> k[kStages];
  Panels<kKeys, kDimV> v[kStages];
  alignas(16) RowRange ranges[2][kJobStages][kQueries];  // They last as long as their jobs.
  WorkTileQueue<kJobStages> queue;
  Pipeline<kStages> k_pipeline, v_pipeline;
  // Between the thread that takes jobs and the one that loads keys.
  Barrier job_posted, job_wanted;
  // From a pair's first block to its second.
  Barrier job_sent;
  uint32_t job_index;

  __device__ __forceinline__ RowRange* ranges_of(PipelineState<kJobStages> job_pipe_state) {
    return ranges[job_pipe_state.parity][job_pipe_state.stage];
  }
};

struct ForwardWork {
  CUtensorMap q, k, v;
  Schedule schedule;
  View o, lse;
  int32_t tile_tokens;  // A block has this many rows of each of its heads.
  Scoring scoring;
  bool merge;
  const float* sinks;
};

}  // namespace seamcheck::optimized::cuda::hopper
