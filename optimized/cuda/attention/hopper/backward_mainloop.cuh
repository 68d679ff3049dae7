// A computing warpgroup of the backward kernel. See backward.cu.
#pragma once

#include "optimized/cuda/attention/hopper/gradient_stores.cuh"

namespace seamcheck::optimized::cuda::hopper {

// A thread's part of a value that TileStatistics has for each column. Unless it is kHeld in
// registers, it stays in shared memory until it is used.
template <int kColumns, bool kHeld>
class ColumnValues {
 public:
  __device__ __forceinline__ void take(const float (&values)[kColumns]) {
    shared_ = reinterpret_cast<const float4*>(values);
    if constexpr (kHeld) {
#pragma unroll
      for (int k = 0; k < kColumns / 16; ++k) held_[k] = read(k);
    }
  }

  // Calls body(i, value) with the value of the column of each of the thread's sums.
  template <class Body>
  __device__ __forceinline__ void for_each(Body body) const {
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) {
      const float4 four = kHeld ? held_[k] : read(k);
      const float own[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) body(k * 8 + i, own[i / 4 * 2 + i % 2]);
    }
  }

 private:
  __device__ __forceinline__ float4 read(int k) const { return shared_[k * 4 + lane_index() % 4]; }

  const float4* shared_;
  float4 held_[kColumns / 16];
};

template <class T, Options kOptions, class Memory>
class BackwardMainloop {
 public:
  __device__ __forceinline__ BackwardMainloop(const BackwardWork& work, Memory& memory, int group)
      : work_(work), memory_(memory), group_(group) {}

  __device__ __forceinline__ void run() {
    if constexpr (Memory::kSharesKeys) {
      find_one_gradient();
    } else {
      find_both_gradients();
    }
  }

 private:
  static constexpr int kQueries = Memory::kQueries;
  static constexpr bool kCapped = kOptions == Options::softcap;
  // Products 64 columns wide take all of shared memory's bandwidth, and other reads wait long for
  // it. Where there are registers, a step's statistics are therefore read in the step before.
  static constexpr bool kReadsAhead = (Memory::kDim == 96 || Memory::kDim == 128) && !kCapped;
  // At 96 the values fit in registers too, which leaves more of that bandwidth.
  static constexpr bool kHoldsValues = Memory::kDim == 96;
  using Columns = ColumnValues<kQueries, kReadsAhead || Memory::kDim == 192>;
  using KeySums = float[Memory::kDim / 2];
  using ValueSums = float[Memory::kDimV / 2];
  using QueryHalf = float[Memory::kHalfColumns / 2];
  using Scores = float[kQueries / 2];
  using Fragments = uint32_t[kQueries / 16][4];
  using ScoreState = PipelineState<Memory::kScoreStages>;

  __device__ __forceinline__ void find_both_gradients() {
    while (next_job()) {
      KeySums dk = {};
      ValueSums dv = {};
      if constexpr (kHoldsValues) {
        if (steps_ > 0) memory_.v.read(key_row(), values_);
      }
      for_each_step([&] { step_both(dk, dv); });
      const KeyReduction reduction(work_, job(), key_row());
      reduction.deliver<T>(work_.dv, dv);
      reduction.deliver<T>(work_.dk, dk);
      reduction.release();
    }
  }

  __device__ __forceinline__ void find_one_gradient() {
    while (next_job()) {
      KeySums sums = {};
      if (group_ == 0) {
        for_each_step([&] { step_values(sums); });
      } else {
        for_each_step([&] { step_keys(sums); });
      }
      const KeyReduction reduction(work_, job(), key_row());
      reduction.deliver<T>(group_ == 0 ? work_.dv : work_.dk, sums);
      reduction.release();
    }
  }

  __device__ __forceinline__ int key_row() const {
    return Memory::kSharesKeys ? 0 : group_ * kGroupRows;
  }
  __device__ __forceinline__ const Job& job() const { return memory_.queue.at(job_pipe_state_); }
  __device__ __forceinline__ bool next_job() {
    job_pipe_state_.advance();
    const Job& next = memory_.queue.wait(job_pipe_state_);
    steps_ = __shfl_sync(kAllLanes, next.steps * next.heads, 0);
    return steps_ >= 0;
  }

  template <class Body>
  __device__ __forceinline__ void for_each_step(Body body) {
    if (kReadsAhead && steps_ > 0) wait_for_queries(pipe_state_);
#pragma unroll 1
    for (step_ = 0; step_ < steps_; ++step_) {
      if constexpr (!kReadsAhead) wait_for_queries(pipe_state_);
      body();
      pipe_state_.advance();
      score_state_.advance();
    }
    if (Memory::kDelaysQueries && steps_ > 0) {
      QueryHalf dq;
      start_query_half(dq);
      wait_for_products<0>(dq);
      memory_.queue.pipeline.release(job_pipe_state_);
      finish_query_half(dq);
    } else {
      memory_.queue.pipeline.release(job_pipe_state_);
    }
  }

  __device__ __forceinline__ void wait_for_queries(PipelineState<Memory::kStages> pipe_state) {
    memory_.pipeline.wait(pipe_state);
    if constexpr (kReadsAhead) {
      queries_ = memory_.step_queries[pipe_state.stage];
      lse_log2_.take(memory_.statistics[pipe_state.stage].lse_log2);
    }
  }
  // A job's last step reads its own again, which spares a branch among the products.
  __device__ __forceinline__ void read_ahead() {
    if constexpr (kReadsAhead) {
      PipelineState<Memory::kStages> next = pipe_state_;
      if (step_ + 1 < steps_) next.advance();
      wait_for_queries(next);
    }
  }

  __device__ __forceinline__ void step_both(KeySums& dk, ValueSums& dv) {
    const auto& q = memory_.q[pipe_state_.stage];
    const auto& d_o = memory_.d_o[pipe_state_.stage];
    Scores scores, d_scores;
    Fragments weights, d_fragments;
    Columns delta;
    const auto start_d_scores = [&] {
      if constexpr (kHoldsValues) {
        start_row_products<T>(d_scores, values_, d_o);
      } else {
        start_row_products<T>(d_scores, memory_.v, key_row(), d_o);
      }
    };
    start_row_products<T>(scores, memory_.k, key_row(), q);
    // Whether there are registers for both results and more.
    constexpr bool kOverlaps = Memory::kDim < 192;
    if constexpr (kOverlaps) start_d_scores();
    mask<kOverlaps ? 1 : 0>(scores);
    if constexpr (!kCapped) exponentiate(scores);
    if constexpr (kReadsAhead) take_delta(delta);
    // An early wait keeps the assembler from moving the next one ahead of the exponentials. With
    // more queries, there are no registers to spare for that.
    constexpr bool kWaitsEarly = kQueries == 64;
    if constexpr (kWaitsEarly) {
      pin(scores);
      memory_.score_pipeline.wait_for_room(score_state_);
    }
    if constexpr (!kOverlaps) start_d_scores();
    wait_for_products<0>(d_scores);
    if constexpr (!kReadsAhead) take_delta(delta);
    if constexpr (kCapped) {
      differentiate_capped(d_fragments, d_scores, scores, delta);
    } else {
      differentiate(d_fragments, d_scores, scores, delta);
    }
    if constexpr (!kWaitsEarly) memory_.score_pipeline.wait_for_room(score_state_);
    share(d_fragments);
    round_to_fragments<T>(weights, scores);
    const auto start_sums = [&] {
      start_weighted_sum<T>(dv, weights, d_o);
      start_weighted_sum<T>(dk, d_fragments, q);
    };
    end_step(start_sums, dk, dv);
  }

  // Of the steps of all jobs so far.
  __device__ __forceinline__ uint32_t step_parity() const {
    static_assert(Memory::kScoreStages == 2);
    return score_state_.stage;
  }

  __device__ __forceinline__ void step_values(ValueSums& dv) {
    Scores scores;
    Fragments weights;
    start_row_products<T>(scores, memory_.k, 0, memory_.q[pipe_state_.stage]);
    mask<0>(scores);
    if constexpr (kCapped) {  // What is handed over includes the cap's slope.
      Scores weighed;
      for_each_weight(scores, [&](int i, float weight) {
        weighed[i] = weight;
        scores[i] = weight * Softcap::slope(scores[i]);
      });
      round_to_fragments<T>(weights, weighed);
    } else {
      exponentiate(scores);
    }
    memory_.weights_read.wait(step_parity() ^ 1);
    for_each_quad(memory_.weights, scores,
                  [](float4* quad, float* four) { *quad = quad_of(four); });
    memory_.weights_stored.arrive();
    if constexpr (!kCapped) round_to_fragments<T>(weights, scores);
    end_step([&] { start_weighted_sum<T>(dv, weights, memory_.d_o[pipe_state_.stage]); }, dv);
  }

  __device__ __forceinline__ void step_keys(KeySums& dk) {
    Scores scores, d_scores;
    Fragments d_fragments;
    start_row_products<T>(d_scores, memory_.v, 0, memory_.d_o[pipe_state_.stage]);
    wait_for_products<0>(d_scores);
    memory_.weights_stored.wait(step_parity());
    for_each_quad(memory_.weights, scores, [](float4* quad, float* four) {
      const float4 value = *quad;
      memcpy(four, &value, sizeof value);
    });
    Columns delta;
    take_delta(delta);
    differentiate(d_fragments, d_scores, scores, delta);
    pin(d_fragments);
    memory_.weights_read.arrive();
    memory_.score_pipeline.wait_for_room(score_state_);
    share(d_fragments);
    end_step([&] { start_weighted_sum<T>(dk, d_fragments, memory_.q[pipe_state_.stage]); }, dk);
  }

  // Runs the step's last products, one for each result, and a half of dq.
  template <class Start, class... Results>
  __device__ __forceinline__ void end_step(Start start_sums, Results&... results) {
    QueryHalf dq;
    if (!Memory::kDelaysQueries || step_ == 0) {
      start_sums();
      read_ahead();
      wait_for_products<0>(results...);
      memory_.pipeline.release(pipe_state_);
      if constexpr (!Memory::kDelaysQueries) {
        find_query_half(dq);
        finish_query_half(dq);
      }
    } else if constexpr (Memory::kSharesKeys) {  // Loads take long here, so the stage goes first.
      start_sums();
      start_query_half(dq);
      wait_for_products<1>(results...);
      memory_.pipeline.release(pipe_state_);
      wait_for_products<0>(dq);
      finish_query_half(dq);
    } else {
      start_query_half(dq);
      start_sums();
      read_ahead();
      wait_for_products<sizeof...(Results)>(dq);
      finish_query_half(dq);
      wait_for_products<0>(results...);
      memory_.pipeline.release(pipe_state_);
    }
  }

  // Of the dS that dq is found from.
  __device__ __forceinline__ ScoreState query_state() const {
    return Memory::kDelaysQueries ? score_state_.previous() : score_state_;
  }

  template <int kCount>
  __device__ __forceinline__ void start_query_columns(float (&dq)[kCount], int column) const {
    start_column_products<T>(dq, memory_.d_scores[query_state().stage], Memory::half_row(group_),
                             memory_.k, column);
  }
  __device__ __forceinline__ void start_query_half(QueryHalf& dq) const {
    memory_.score_pipeline.wait(query_state());
    start_query_columns(dq, Memory::half_column(group_));
  }

  // The halves of 192 columns meet within a panel, so each takes two products.
  __device__ __forceinline__ void find_query_half(QueryHalf& dq) const {
    if constexpr (Memory::kDim == 192) {
      float narrow[16], wide[32];
      memory_.score_pipeline.wait(query_state());
      start_query_columns(wide, group_ * 128);
      start_query_columns(narrow, 64 + group_ * 32);
      wait_for_products<0>(narrow, wide);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        dq[i] = group_ == 0 ? wide[i] : narrow[i];
        dq[i + 16] = group_ == 0 ? wide[i + 16] : wide[i];
        dq[i + 32] = group_ == 0 ? narrow[i] : wide[i + 16];
      }
    } else {
      start_query_half(dq);
      wait_for_products<0>(dq);
    }
  }

  __device__ __forceinline__ void finish_query_half(QueryHalf& dq) {
    memory_.score_pipeline.release(query_state());
    // Both barriers change phase once a step.
    const uint32_t parity = Memory::kScoreStages == 2 ? query_state().stage : query_state().parity;
    memory_.targets[group_].ready.wait(parity);
    deliver_query_half<T>(work_.dq, memory_, group_, dq);
  }

  // Waits for the scores, squashes them under a softcap, and hides those of pairs that do not see
  // each other.
  template <int kPending>
  __device__ __forceinline__ void mask(Scores& scores) const {
    const StepQueries queries = kReadsAhead ? queries_ : memory_.step_queries[pipe_state_.stage];
    const int32_t first_query = queries.first_row;
    const bool masked = __any_sync(kAllLanes, queries.masked);
    wait_for_products<kPending>(scores);
    if constexpr (kCapped) work_.scoring.softcap.squash_all(scores);
    if (!masked) return;
    const RowRange* ranges = memory_.ranges + key_row();
    hide(scores, {ranges[row_in_group(0)], ranges[row_in_group(1)]}, first_query);
    if (kOptions == Options::none || work_.schedule.exact_ranges == nullptr) return;
    const RowRange* seen = work_.schedule.exact_ranges[job().tile];
    if (__any_sync(kAllLanes, seen != nullptr)) {
      hide_by_column(scores, seen, job().own.row + key_row(), first_query);
    }
  }

  template <class Body>
  __device__ __forceinline__ void for_each_weight(const Scores& scores, Body body) {
    if constexpr (!kReadsAhead) lse_log2_.take(memory_.statistics[pipe_state_.stage].lse_log2);
    lse_log2_.for_each([&](int i, float lse_log2) {
      body(i, fast_exp2(fmaf(scores[i], work_.scoring.scale_log2, -lse_log2)));
    });
  }
  __device__ __forceinline__ void exponentiate(Scores& scores) {
    for_each_weight(scores, [&](int i, float weight) { scores[i] = weight; });
  }

  __device__ __forceinline__ void take_delta(Columns& delta) const {
    delta.take(memory_.statistics[pipe_state_.stage].delta);
  }

  __device__ __forceinline__ void differentiate(Fragments& result, Scores& d_weights,
                                                const Scores& weights, const Columns& delta) const {
    delta.for_each([&](int i, float own) { d_weights[i] = weights[i] * (d_weights[i] - own); });
    round_to_fragments<T>(result, d_weights);
  }

  // No registers are free for the cap's slopes, so the scores stay squashed until dP is there.
  __device__ __forceinline__ void differentiate_capped(Fragments& result, Scores& d_weights,
                                                       Scores& scores, const Columns& delta) {
    delta.for_each(
        [&](int i, float own) { d_weights[i] = Softcap::slope(scores[i]) * (d_weights[i] - own); });
    for_each_weight(scores, [&](int i, float weight) {
      scores[i] = weight;
      d_weights[i] *= weight;
    });
    round_to_fragments<T>(result, d_weights);
  }

  __device__ __forceinline__ void share(const Fragments& d_scores) const {
    memory_.d_scores[score_state_.stage].store(key_row(), d_scores);
    memory_.score_pipeline.publish(score_state_);
  }

  const BackwardWork& work_;
  Memory& memory_;
  const int group_;
  PipelineState<1> job_pipe_state_{0, 1};  // The one before the first.
  PipelineState<Memory::kStages> pipe_state_;
  ScoreState score_state_;
  int32_t steps_ = 0;  // Over all of the job's heads.
  int32_t step_ = 0;
  StepQueries queries_;
  Columns lse_log2_;
  uint32_t values_[Memory::kDimV / 16][4];
};

}  // namespace seamcheck::optimized::cuda::hopper
