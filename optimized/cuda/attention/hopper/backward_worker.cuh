// A computing warpgroup of the backward kernel, and how far it has come. See backward.cu.
#pragma once

#include "optimized/cuda/attention/hopper/backward.cuh"

namespace seamcheck::optimized::cuda::hopper {

// Calls body(i, value) with the value of the column of each of the thread's sums.
template <int kColumns, class Body>
__device__ __forceinline__ void for_each_column(const float (&values)[kColumns], Body body) {
#pragma unroll
  for (int k = 0; k < kColumns / 16; ++k) {
    const float4 four = reinterpret_cast<const float4*>(values)[k * 4 + lane_index() % 4];
    const float own[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) body(k * 8 + i, own[i / 4 * 2 + i % 2]);
  }
}

template <class T, int kDim>
class BackwardWorker {
 public:
  __device__ __forceinline__ BackwardWorker(const BackwardWork& work, BackwardMemory<kDim>& memory,
                                            int group)
      : work_(work), memory_(memory), group_(group) {}

  __device__ __forceinline__ void run() {
    if constexpr (Memory::kSharesKeys) {
      find_one_gradient();
    } else {
      find_both_gradients();
    }
  }

 private:
  using Memory = BackwardMemory<kDim>;
  static constexpr int kQueries = Memory::kQueries;
  static constexpr int kHalfColumns = kQueries * kDim / kGroupRows / kGroups;  // Of a step's dq.
  using Gradient = float[kDim / 2];
  using QueryHalf = float[kHalfColumns / 2];
  using Scores = float[kQueries / 2];
  using Fragments = uint32_t[kQueries / 16][4];

  // Numbered barriers, for both warpgroups.
  static constexpr int kWeightsStored = 1;
  static constexpr int kWeightsRead = 2;
  static constexpr int kThreads = kGroups * kGroupThreads;

  __device__ __forceinline__ void find_both_gradients() {
    while (next_job()) {
      Gradient dk = {};
      Gradient dv = {};
      for_each_step([&] { step_both(dk, dv); });
      store(work_.dv, dv);
      store(work_.dk, dk);
    }
  }

  __device__ __forceinline__ void find_one_gradient() {
    if (group_ == 1) named_barrier_arrive(kWeightsRead, kThreads);
    while (next_job()) {
      Gradient sums = {};
      if (group_ == 0) {
        for_each_step([&] { step_values(sums); });
      } else {
        for_each_step([&] { step_keys(sums); });
      }
      store(group_ == 0 ? work_.dv : work_.dk, sums);
    }
    if (group_ == 0) named_barrier_sync(kWeightsRead, kThreads);  // Leaves no barrier half full.
  }

  __device__ __forceinline__ int key_row() const {
    return Memory::kSharesKeys ? 0 : group_ * kGroupRows;
  }
  __device__ __forceinline__ const Job& job() const {
    return memory_.queue.jobs[job_pipe_state_.parity];
  }
  __device__ __forceinline__ bool next_job() {
    job_pipe_state_.advance();
    steps_ = __shfl_sync(kAllLanes, memory_.queue.wait(job_pipe_state_).steps, 0);
    return steps_ != Job::kNone;
  }

  template <class Body>
  __device__ __forceinline__ void for_each_step(Body body) {
#pragma unroll 1
    for (step_ = 0; step_ < steps_; ++step_) {
      memory_.pipeline.wait(pipe_state_);
      body();
      pipe_state_.advance();
    }
    if (steps_ > 0) {
      QueryHalf dq;
      start_query_half(dq);
      finish_query_half<0>(dq);
    }
    memory_.queue.pipeline.release(job_pipe_state_);
  }

  __device__ __forceinline__ void step_both(Gradient& dk, Gradient& dv) {
    const auto& q = memory_.q[pipe_state_.stage];
    const auto& d_o = memory_.d_o[pipe_state_.stage];
    Scores scores, d_scores;
    Fragments weights, d_fragments;
    start_row_products<T>(scores, memory_.k, key_row(), q);
    start_row_products<T>(d_scores, memory_.v, key_row(), d_o);
    exponentiate<1>(scores);
    // An early wait keeps the assembler from moving the next one ahead of the exponentials. With
    // more queries, there are no registers to spare for that.
    constexpr bool kWaitsEarly = kQueries == 64;
    if constexpr (kWaitsEarly) {
      pin(scores);
      memory_.score_pipeline.wait_for_room(pipe_state_);
    }
    wait_for_products<0>(d_scores);
    differentiate(d_fragments, d_scores, scores);
    if constexpr (!kWaitsEarly) memory_.score_pipeline.wait_for_room(pipe_state_);
    share(d_fragments);
    round_to_fragments<T>(weights, scores);
    const auto start_sums = [&] {
      start_weighted_sum<T>(dv, weights, d_o);
      start_weighted_sum<T>(dk, d_fragments, q);
    };
    end_step(start_sums, dk, dv);
  }

  __device__ __forceinline__ void step_values(Gradient& dv) {
    Scores scores;
    Fragments weights;
    start_row_products<T>(scores, memory_.k, 0, memory_.q[pipe_state_.stage]);
    exponentiate<0>(scores);
    named_barrier_sync(kWeightsRead, kThreads);
#pragma unroll
    for (int quad = 0; quad < Sums::kThreadQuads; ++quad) passing(quad) = quad_of(scores, quad);
    named_barrier_arrive(kWeightsStored, kThreads);
    round_to_fragments<T>(weights, scores);
    end_step([&] { start_weighted_sum<T>(dv, weights, memory_.d_o[pipe_state_.stage]); }, dv);
  }

  __device__ __forceinline__ void step_keys(Gradient& dk) {
    Scores scores, d_scores;
    Fragments d_fragments;
    start_row_products<T>(d_scores, memory_.v, 0, memory_.d_o[pipe_state_.stage]);
    wait_for_products<0>(d_scores);
    named_barrier_sync(kWeightsStored, kThreads);
#pragma unroll
    for (int quad = 0; quad < Sums::kThreadQuads; ++quad) {
      const float4 four = passing(quad);
      memcpy(scores + quad * 4, &four, sizeof four);
    }
    differentiate(d_fragments, d_scores, scores);
    pin(d_fragments);
    named_barrier_arrive(kWeightsRead, kThreads);
    memory_.score_pipeline.wait_for_room(pipe_state_);
    share(d_fragments);
    end_step([&] { start_weighted_sum<T>(dk, d_fragments, memory_.q[pipe_state_.stage]); }, dk);
  }

  // Runs the step's last products, one for each result, beside the dq of the step before.
  template <class Start, class... Results>
  __device__ __forceinline__ void end_step(Start start_sums, Results&... results) {
    QueryHalf dq;
    if (step_ == 0) {
      start_sums();
      wait_for_products<0>(results...);
      memory_.pipeline.release(pipe_state_);
    } else if (Memory::kSharesKeys) {  // Loads take long here, so the stage is released first.
      start_sums();
      start_query_half(dq);
      wait_for_products<1>(results...);
      memory_.pipeline.release(pipe_state_);
      finish_query_half<0>(dq);
    } else {
      start_query_half(dq);
      start_sums();
      finish_query_half<sizeof...(Results)>(dq);
      wait_for_products<0>(results...);
      memory_.pipeline.release(pipe_state_);
    }
  }

  __device__ __forceinline__ int half_row() const {
    return group_ * kHalfColumns / kDim * kGroupRows;
  }
  __device__ __forceinline__ int half_column() const { return group_ * kHalfColumns % kDim; }

  __device__ __forceinline__ void start_query_half(QueryHalf& dq) const {
    memory_.score_pipeline.wait(pipe_state_.previous());
    start_column_products<T>(dq, memory_.d_scores[pipe_state_.previous().stage], half_row(),
                             memory_.k, half_column());
  }

  template <int kPending>
  __device__ __forceinline__ void finish_query_half(QueryHalf& dq) {
    float4* to =
        work_.dq.at(job().other.head, job().other_tile + step_ - 1, half_row(), half_column());
    wait_for_products<kPending>(dq);
    memory_.score_pipeline.release(pipe_state_.previous());
    add_from_registers(to, dq);
  }

  __device__ __forceinline__ float4& passing(int quad) const {
    return memory_.passing[quad * kGroupThreads + group_thread()];
  }

  // Waits for the scores, and turns them into weights.
  template <int kPending>
  __device__ __forceinline__ void exponentiate(Scores& scores) const {
    const int32_t first_query = job().other.row - step_ * kQueries;
    const bool masked = __any_sync(kAllLanes, needs_mask(job().open, first_query, kQueries));
    wait_for_products<kPending>(scores);
    if (masked) {
      const RowRange* ranges =
          work_.schedule.ranges + int64_t{job().tile} * Memory::kKeys + key_row();
      hide(scores, {ranges[row_in_group(0)], ranges[row_in_group(1)]}, first_query);
    }
    for_each_column(memory_.statistics[pipe_state_.stage].lse_log2, [&](int i, float lse_log2) {
      scores[i] = fast_exp2(fmaf(scores[i], work_.scale_log2, -lse_log2));
    });
  }

  __device__ __forceinline__ void differentiate(Fragments& result, Scores& d_weights,
                                                const Scores& weights) const {
    for_each_column(memory_.statistics[pipe_state_.stage].delta, [&](int i, float delta) {
      d_weights[i] = weights[i] * (d_weights[i] - delta);
    });
    round_to_fragments<T>(result, d_weights);
  }

  __device__ __forceinline__ void share(const Fragments& d_scores) const {
    memory_.d_scores[pipe_state_.stage].store(key_row(), d_scores);
    memory_.score_pipeline.publish(pipe_state_);
  }

  __device__ __forceinline__ void store(const KeyGradient& gradient, const Gradient& sums) const {
    const Corner own = job().own;
    if (gradient.sums.quads != nullptr) {
      if (steps_ > 0)
        add_from_registers(gradient.sums.at(own.head, job().tile, key_row(), 0), sums);
      return;
    }
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int32_t row = own.row + key_row() + row_in_group(slot);
      store_sums<T>(gradient.view, gradient.view.offset(own.batch, own.first_token + row, own.head),
                    row >= 0, sums, slot, gradient.blend);
    }
  }

  const BackwardWork& work_;
  Memory& memory_;
  const int group_;
  PipelineState<1> job_pipe_state_{0, 1};  // The one before the first.
  PipelineState<Memory::kStages> pipe_state_;
  int32_t steps_ = 0;
  int32_t step_ = 0;
};

}  // namespace seamcheck::optimized::cuda::hopper
