// A warpgroup carries 64 value columns of the state, or of its gradient, through a segment. It
// holds them transposed, in fp32 accumulators, so every result is the left operand of the next
// product without leaving registers.
//
// A load from shared memory waits behind the products before it, so loads come first.
#pragma once

#include "optimized/cuda/gdn/hopper/scan_memory.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

// Over all of a block's tasks.
struct RecurrenceCounts {
  uint32_t steps = 0, kept_states = 0;
};

// Two recurrences take turns at starting their steps, so that one has products under way while the
// other does arithmetic.
class Turns {
 public:
  __device__ __forceinline__ Turns(int recurrence, bool are_taken)
      : recurrence_(recurrence), are_taken_(are_taken) {
    if (recurrence == 1) pass();
  }
  __device__ __forceinline__ void wait() const {
    if (are_taken_) named_barrier_sync(1 + recurrence_, kSlices * kGroupThreads);
  }
  __device__ __forceinline__ void pass() const {
    if (are_taken_) named_barrier_arrive(2 - recurrence_, kSlices * kGroupThreads);
  }

 private:
  int recurrence_;
  bool are_taken_;
};

template <class T, Direction kDirection, bool kOutputs>
class Recurrence {
 public:
  using Memory = ScanMemory<kOutputs>;

  __device__ __forceinline__ Recurrence(const Job<T>& job, const ListedTask& task, Memory& memory,
                                        int index, RecurrenceCounts& counts, Turns turns)
      : job_(job), task_(task), memory_(memory), index_(index), counts_(counts), turns_(turns) {}

  __device__ __forceinline__ void run() {
    const auto for_each = [&](int /*columns*/, auto body) {
      const int first_column = (task_.slice + index_) * kSlice + row_in_group(0);
      const int first_key = Accumulator::column(0);
#pragma unroll
      for (int i = 0; i < kDim / 2; ++i) {
        body(state_[i], first_key + i / 4 * 8 + i % 2, first_column + slot_of(i) * 8);
      }
    };
    // Short sequences spend much of their time on their states, whose strides are known here.
    if (finds_factor()) {
      load_state(job_, task_, kDirection, for_each);
    } else if (task_.start != nullptr) {
      const float* from = task_.start + first_element();
#pragma unroll
      for (int i = 0; i < kDim / 2; ++i) state_[i] = __ldg(from + element(i));
    }
    uint32_t& step = counts_.steps;
    const uint32_t end = step + __shfl_sync(kAllLanes, task_.chunks, 0);
#pragma unroll 1
    for (; step < end; ++step) {
      memory_.wait_until_ready(step);
      const auto& factors = memory_.factors[step % Memory::kStages];
      const auto& inputs = memory_.inputs[step % Memory::kStages];
      if constexpr (std::is_same_v<T, fp16>) change_gain(factors);
      if constexpr (kDirection == kForward) {
        step_forward(inputs, factors);
      } else {
        step_back(inputs, factors);
      }
      wait_for_products<0>(state_);
      memory_.copied.release(step);
    }
    if (finds_factor()) {
      store_state(job_, task_, kDirection, inverse_of_gain(gain_), for_each);
    } else if (task_.end != nullptr) {
      float* to = task_.end + first_element();
#pragma unroll
      for (int i = 0; i < kDim / 2; ++i)
        __stwb(to + element(i), kFolds<T> ? state_[i] : state_[i] * inverse_of_gain(gain_));
    }
  }

 private:
  using Inputs = typename Memory::Inputs;
  using Factors = StepFactors<kOutputs>;
  using StateFragments = uint32_t[kDim / 16][4];

  __device__ __forceinline__ bool finds_factor() const {
    return !kOutputs && kDirection == kForward && task_.role == Role::factor;
  }

  // In a state in global memory, sum i of the thread is first_element() + element(i).
  __device__ __forceinline__ int first_element() const {
    return Accumulator::column(0) * kDim + (task_.slice + index_) * kSlice + row_in_group(0);
  }
  __device__ static constexpr int element(int i) {
    return (i / 4 * 8 + i % 2) * kDim + slot_of(i) * 8;
  }

  __device__ __forceinline__ void step_forward(const Inputs& inputs, const Factors& factors) {
    const bool keeps_state = factors.keeps_state;
    Fragments error;
    load_values(error);
    const ByColumn through_k(factors.through_k);
    StateFragments state;
    round_operand(state, [&](int i) { return state_[i]; });
    Sums recalled, o;
    turns_.wait();
    start_product<T, kOverColumns>(recalled, state, inputs.k, false);
    if constexpr (kOutputs) start_product<T, kOverColumns>(o, state, inputs.q, false);
    turns_.pass();

    // Any sooner, and the assembler would scale the state before it starts the products.
    const float whole_decay = factors.whole_decay;
    wait_for_products<kOutputs ? 1 : 0>(recalled);

    // r = (I + L beta)^-1 (V - entry K S).
    round_operand(error, [&](int i) {
      return fmaf(-through_k[i], recalled[i],
                  element_of<T>(error[i / 8], i % 8) * (kFolds<T> ? 1.0F : gain_));
    });
    const ByColumn through_q(factors.through_q), shares(factors.shares);
    Sums r;
    if constexpr (kOutputs) {
      start_triangular_product<T, kOverColumns>(r, error, inputs.inverse, false);
      wait_for_products<1>(o);
      // If this followed the first products, the assembler would wait for both.
      scale_state(whole_decay);
#pragma unroll
      for (int i = 0; i < kSums; ++i) o[i] *= through_q[i];
      pin(o);
    } else {
      // A triangular product here would make the assembler run all products one by one.
      start_product<T, kOverColumns>(r, error, inputs.inverse, false);
      scale_state(whole_decay);
      keep_state(keeps_state, state);
    }
    wait_for_products<0>(r);

    // The tokens write beta r to the state, where the later ones read it.
    Fragments written, at_exit;
    if constexpr (kOutputs) {
      const ByColumn beta(factors.beta);
      round_operand(written, [&](int i) { return kFolds<T> ? r[i] : r[i] * beta[i]; });
      start_triangular_product<T, kOverRows>(o, written, inputs.scores, true);
    }
    round_operand(at_exit, [&](int i) { return r[i] * shares[i]; });
    start_product<T, kOverRows>(state_, at_exit, inputs.k, true);
    if constexpr (kOutputs) {
      wait_for_products<1>(o);
      const float scale = job_.scale * inverse_of_gain(gain_);
      send_result([&](int i) { return kFolds<T> ? o[i] : o[i] * scale; });
    } else {
      send_result([&](int i) { return r[i]; });
    }
  }

  __device__ __forceinline__ void step_back(const Inputs& inputs, const Factors& factors) {
    const float scale = kFolds<T> ? 1.0F : job_.scale * gain_;
    const float whole_decay = factors.whole_decay;
    const bool keeps_state = factors.keeps_state;
    Fragments d_o;
    load_values(d_o);
    const ByColumn through_k(factors.through_k);
    StateFragments state;
    round_operand(state, [&](int i) { return state_[i]; });
    pin(d_o);
    Sums from_state, from_outputs;
    begin_product();
    queue_product<T, kOverColumns>(from_state, state, inputs.k, false);
    queue_product<T, kOverColumns>(from_outputs, d_o, inputs.scores, false);
    scale_state(whole_decay);
    keep_state(keeps_state, state);
    wait_for_products<0>(from_state, from_outputs);

    // w = (I + beta L)^-T (scale P^T dO + exit K dS).
    const ByColumn through_q(factors.through_q), shares(factors.shares);
    Fragments direct, read, erased;
    round_operand(
        direct, [&](int i) { return fmaf(from_state[i], through_k[i], from_outputs[i] * scale); });
    Sums w;
    start_product<T, kOverRows>(w, direct, inputs.inverse, false);
    round_operand(read,
                  [&](int i) { return element_of<T>(d_o[i / 8], i % 8) * (through_q[i] * scale); });
    start_product<T, kOverRows>(state_, read, inputs.q, true);
    wait_for_products<1>(w);

    round_operand(erased, [&](int i) { return w[i] * shares[i]; });
    start_product<T, kOverRows>(state_, erased, inputs.k, true);
    send_result([&](int i) { return w[i]; });
  }

  __device__ __forceinline__ SliceTile& values() const {
    return memory_.values[index_][counts_.steps % Memory::kValueStages];
  }
  __device__ __forceinline__ void load_values(Fragments& to) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) load_transposed(to[block], values(), block);
  }

  // Sum i of the operand is value(i).
  template <int kCount, class Value>
  __device__ __forceinline__ static void round_operand(uint32_t (&to)[kCount][4], Value value) {
#pragma unroll
    for (int i = 0; i < 8 * kCount; i += 2) to[i / 8][i / 2 % 4] = pack<T>(value(i), value(i + 1));
    pin(to);
  }

  __device__ __forceinline__ void scale_state(float factor) {
#pragma unroll
    for (float& element : state_) element *= factor;
    pin(state_);
  }

  __device__ __forceinline__ void change_gain(const Factors& factors) {
    const float gain = finds_factor() ? gain_for(decay_so_far_, kForwardExponent) : factors.gain;
    if (gain != gain_) scale_state(gain * inverse_of_gain(gain_));
    gain_ = gain;
    decay_so_far_ *= factors.whole_decay;
  }

  __device__ __forceinline__ void keep_state(bool keeps, const StateFragments& state) const {
    if (!__any_sync(kAllLanes, keeps)) return;
    memory_.states_ready[index_].wait_for_room(counts_.kept_states);
    memory_.leaving_states[index_].store(0, state);
    memory_.states_ready[index_].full(counts_.kept_states++).arrive();
  }

  // A warp overwrites only the columns that it has loaded itself. The fence for the copy engine is
  // the sender's, since here it would outlast the products.
  template <class Value>
  __device__ __forceinline__ void send_result(Value value) const {
    Fragments result;
    round_operand(result, value);
    store_transposed(values(), result);

    memory_.results_ready[index_][counts_.steps % Memory::kValueStages].arrive();
  }

  const Job<T>& job_;
  const ListedTask& task_;
  Memory& memory_;
  const int index_;
  RecurrenceCounts& counts_;
  const Turns turns_;
  float state_[kDim / 2] = {};
  float gain_ = 1;
  float decay_so_far_ = 1;
};

}  // namespace seamcheck::optimized::cuda::gdn::fused
