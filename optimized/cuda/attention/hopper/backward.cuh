// What the backward kernel is given, and its shared memory.
#pragma once

#include "optimized/cuda/attention/hopper/schedule.cuh"
#include "optimized/cuda/attention/hopper/sums.cuh"

namespace seamcheck::optimized::cuda::hopper {

constexpr int kGroups = 2;

// The barriers of a pipeline of buffers that one or both warpgroups store, and both then read with
// the tensor cores. That needs a proxy fence in between, which would hold up a warpgroup until its
// stores had drained, so another thread passes each buffer on.
template <int kStages>
struct ScorePipeline : Pipeline<kStages, Arrival::every_thread> {
  Barrier stored[kStages];

  __device__ __forceinline__ void initialize(int storing_groups) {
    Pipeline<kStages, Arrival::every_thread>::initialize(kGroups);
    for (Barrier& barrier : stored) barrier.initialize(storing_groups * kGroupThreads);
  }
  __device__ __forceinline__ void wait_for_room(PipelineState<kStages> pipe_state) {
    this->empty[pipe_state.stage].wait(pipe_state.parity ^ 1);
  }
  __device__ __forceinline__ void publish(PipelineState<kStages> pipe_state) {
    stored[pipe_state.stage].arrive();
  }
  __device__ __forceinline__ void pass_on(PipelineState<kStages> pipe_state) {
    stored[pipe_state.stage].wait(pipe_state.parity);
    fence_async_proxy();
    this->full[pipe_state.stage].arrive();
  }
};

// What the loader tells the warpgroups about a step.
struct alignas(8) StepQueries {
  int32_t first_row;
  int32_t masked;  // Whether some pairs do not see each other.
};

// What a writer tells its warpgroup about one step's half of dq. See query_writer.cuh.
struct QueryTarget {
  Corner corner;  // In dq.
  float4* sums;
  SumPosition position;
  Barrier ready, done;
};

template <int kKeyDim, int kValueDim>
struct BackwardMemory {
  static constexpr int kDim = kKeyDim;
  static constexpr int kDimV = kValueDim;
  static constexpr bool kSharesKeys = kDim == 256;
  static constexpr int kKeys = kSharesKeys ? kGroupRows : kGroups * kGroupRows;
  static constexpr int kQueries = kDim == 64 ? 128 : 64;
  static constexpr int kStages = kDim == 96 || kDim == 128 ? 3 : 2;
  // At 192 there are no registers for dq beside the step's other products.
  static constexpr bool kDelaysQueries = kDim != 192;
  static constexpr bool kStagesQueries = !kSharesKeys;  // At 256 there is no room.
  // At 64 shared memory is the bound, so staging pays only where it hides the waits of an order.
  static constexpr bool kStagesUnordered = kStagesQueries && kDim != 64;
  // Up to here, keeping the sums of dq in order costs less than clearing and converting them.
  static constexpr int kOrderedSpan = kDim == 64 || kDim == 256 ? 2048 : 4096;
  static constexpr int kScoreStages = kDelaysQueries ? 2 : 1;

  // A warpgroup's half of a step's dq has 64 rows, and this many columns.
  static constexpr int kHalfColumns = kQueries * kDim / kGroupRows / kGroups;
  static constexpr int kHalfQuads = kHalfColumns / 8 * kGroupThreads;
  __device__ __forceinline__ static int half_row(int group) {
    return kHalfColumns == kDim ? group * kGroupRows : 0;
  }
  __device__ __forceinline__ static int half_column(int group) {
    return kHalfColumns == kDim ? 0 : group * kHalfColumns;
  }

  Panels<kKeys, kDim, std::min(kHalfColumns, kPanelColumns)> k;
  Panels<kKeys, kDimV> v;
  Panels<kQueries, kDim> q[kStages];
  Panels<kQueries, kDimV> d_o[kStages];
  Panels<kKeys, kQueries> d_scores[kScoreStages];
  float4 staged[kGroups][kStagesQueries ? kHalfQuads : 1];
  // With shared keys, P^T on its way to the other warpgroup.
  float4 weights[kSharesKeys ? kQueries / 8 * kGroupThreads : 1];
  TileStatistics<kQueries> statistics[kStages];
  RowRange ranges[kKeys];
  WorkTileQueue<1> queue;
  Pipeline<kStages, Arrival::every_thread> pipeline;
  ScorePipeline<kScoreStages> score_pipeline;
  Barrier weights_stored, weights_read;
  QueryTarget targets[kGroups];
  StepQueries step_queries[kStages];
  bool ordered;
};

struct Gradient {
  View view;
  Sums sums;
  Blend blend;
};

struct BackwardWork {
  CUtensorMap q, k, v, d_o;
  Schedule schedule;
  const float* statistics;
  Gradient dq, dk, dv;
  Semaphore* query_semaphores;  // For each half of each tile of dq.
  Semaphore* key_semaphores;    // For each warp's part of each tile of dk and dv.
  Scoring scoring;
};

// What a kernel knows of. Each knows all that those before it do.
enum class Options { none, key_ranges, softcap };

}  // namespace seamcheck::optimized::cuda::hopper
