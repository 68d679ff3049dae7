// A warpgroup carries 64 value columns of the state, or of its gradient, through a segment. It
// holds them transposed, in fp32 accumulators, so every result is the left operand of the next
// product without leaving registers.
#pragma once

#include "optimized/cuda/gdn/hopper/scan_memory.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

template <class T, Direction kDirection, bool kOutputs>
class Recurrence {
 public:
  using Memory = ScanMemory<kOutputs>;

  // If it `keeps`, it sends out the states, and r or w.
  __device__ __forceinline__ Recurrence(const Job<T>& job, const ScanTask& task, Memory& memory,
                                        int index, bool keeps)
      : job_(job), task_(task), memory_(memory), index_(index), keeps_(keeps) {}

  // Steps are counted over all of the block's tasks.
  __device__ __forceinline__ void run(uint32_t& step) {
    const auto for_each = [&](int /*columns*/, auto body) {
      const int first_column = (task_.slice + index_) * kSlice + row_in_group(0);
      const int first_key = Accumulator::column(0);
#pragma unroll
      for (int i = 0; i < kDim / 2; ++i) {
        body(state_[i], first_key + i / 4 * 8 + i % 2, first_column + slot_of(i) * 8);
      }
    };
    load_state(job_, task_, kDirection, for_each);
#pragma unroll 1
    for (const uint32_t end = step + __shfl_sync(kAllLanes, task_.chunks, 0); step < end; ++step) {
      // All waits come first, since the assembler moves arithmetic past them and so out of the
      // products' shadow. The solver has waited for the inputs.
      barriers().sources.wait_until_full(step);
      memory_.solutions.wait_until_full(step);
      const Gates& gates = memory_.gates[step % Memory::kStages];
      if constexpr (std::is_same_v<T, fp16>) change_gain(gates);
      if constexpr (kDirection == kForward) {
        step_forward(step, gates);
      } else {
        step_back(step, gates);
      }
      wait_for_products<0>(state_);
      memory_.inputs.release(step);
    }
    store_state(job_, task_, kDirection, inverse_of_gain(gain_), for_each);
  }

 private:
  using StateFragments = uint32_t[kDim / 16][4];

  __device__ __forceinline__ void step_forward(uint32_t step, const Gates& gates) {
    const auto& keys = memory_.keys[step % Memory::kStages];
    const auto& solved = memory_.solved[step % Memory::kSolvedStages];
    StateFragments state;
    round_state(state, step);
    Sums recalled, o;
    start_product<T, kOverColumns>(recalled, state, keys, false);
    if constexpr (kOutputs) start_product<T, kOverColumns>(o, state, keys, false, kChunk);
    if constexpr (!kOutputs) scale_state(gates.whole_decay());
    wait_for_products<0>(recalled);

    // r = (I + L beta)^-1 (V - entry K S).
    Fragments error;
    load_source(error, step);
    const ByColumn entry(gates.entry);
#pragma unroll
    for (int i = 0; i < kSums; i += 2) {
      uint32_t& pair = error[i / 8][i / 2 % 4];
      const float2 v = unpack<T>(pair);
      pair = pack<T>(fmaf(-entry[i], recalled[i], v.x * gain_),
                     fmaf(-entry[i + 1], recalled[i + 1], v.y * gain_));
    }
    pin(error);
    Sums r;
    start_product<T, kOverColumns>(r, error, solved.inverse, false);
    // Only the use of the loaded registers shows that the copy engine may refill their source.
    barriers().sources.release(step);
    if constexpr (kOutputs) {
      // If this followed the first products, the assembler would wait for them.
      scale_state(gates.whole_decay());
      pin(o);
#pragma unroll
      for (int i = 0; i < kSums; ++i) o[i] *= entry[i];
      pin(o);
    }
    wait_for_products<0>(r);
    const ByColumn shares(memory_.shares[step % Memory::kSolvedStages]);

    // The tokens write beta r to the state, where the later ones read it.
    Fragments written, at_exit;
    if constexpr (kOutputs) {
      const ByColumn beta(gates.beta);
      round_operand(written, [&](int i) { return kScoresHoldBeta<T> ? r[i] : r[i] * beta[i]; });
      start_product<T, kOverRows>(o, written, solved.scores, true);
    }
    round_operand(at_exit, [&](int i) { return r[i] * shares[i]; });
    start_product<T, kOverRows>(state_, at_exit, keys, true);
    if constexpr (kOutputs) {
      wait_for_products<1>(o);
      const float scale = job_.scale * inverse_of_gain(gain_);
      send_result([&](int i) { return o[i] * scale; }, step);
    } else if (keeps_) {
      send_result([&](int i) { return r[i]; }, step);
    }
  }

  __device__ __forceinline__ void step_back(uint32_t step, const Gates& gates) {
    const auto& keys = memory_.keys[step % Memory::kStages];
    const auto& solved = memory_.solved[step % Memory::kSolvedStages];
    const float scale = job_.scale * gain_;
    StateFragments state;
    round_state(state, step);
    Sums from_state;
    start_product<T, kOverColumns>(from_state, state, keys, false);
    scale_state(gates.whole_decay());

    Fragments d_o, read;
    load_source(d_o, step);
    const ByColumn entry(gates.entry);
    round_operand(read,
                  [&](int i) { return element_of<T>(d_o[i / 8], i % 8) * (scale * entry[i]); });
    wait_for_products<0>(from_state);

    // w = (I + beta L)^-T (scale P^T dO + exit K dS).
    Sums from_outputs, w;
    start_product<T, kOverColumns>(from_outputs, d_o, solved.scores, false);
    start_product<T, kOverRows>(state_, read, keys, true, kChunk);
    barriers().sources.release(step);
    wait_for_products<1>(from_outputs);
    const ByColumn exit(gates.exit);
    Fragments direct, erased;
    round_operand(direct, [&](int i) { return from_outputs[i] * scale + from_state[i] * exit[i]; });
    start_product<T, kOverRows>(w, direct, solved.inverse, false);
    const ByColumn shares(memory_.shares[step % Memory::kSolvedStages]);
    wait_for_products<0>(w, state_);

    round_operand(erased, [&](int i) { return w[i] * shares[i]; });
    start_product<T, kOverRows>(state_, erased, keys, true);
    if (keeps_) send_result([&](int i) { return w[i]; }, step);
  }

  __device__ __forceinline__ RecurrenceBarriers& barriers() const {
    return memory_.barriers[index_];
  }

  __device__ __forceinline__ void load_source(Fragments& to, uint32_t step) const {
    const SliceTile& tile = memory_.recurrences[index_].sources[step % RecurrenceMemory::kStages];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) load_transposed(to[block], tile, block);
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

  __device__ __forceinline__ void change_gain(const Gates& gates) {
    const bool finds_factor = !kOutputs && task_.role == Role::factor;
    const float gain =
        finds_factor ? gain_for(decay_so_far_, kForwardExponent) : gates.gains[kDirection];
    if (gain != gain_) scale_state(gain * inverse_of_gain(gain_));
    gain_ = gain;
    decay_so_far_ *= gates.whole_decay();
  }

  __device__ __forceinline__ void round_state(StateFragments& state, uint32_t step) {
    round_operand(state, [&](int i) { return state_[i]; });
    if constexpr (!kOutputs) {
      if (!keeps_) return;
      barriers().state.wait_for_room(step);
      memory_.leaving_state(index_).store(0, state);
      barriers().state.publish(step);
    }
  }

  template <class Value>
  __device__ __forceinline__ void send_result(Value value, uint32_t step) const {
    Fragments result;
    round_operand(result, value);
    barriers().result.wait_for_room(step);
    store_transposed(memory_.recurrences[index_].result, result);
    barriers().result.publish(step);
  }

  const Job<T>& job_;
  const ScanTask& task_;
  Memory& memory_;
  const int index_;
  const bool keeps_;
  float state_[kDim / 2] = {};
  float gain_ = 1;
  float decay_so_far_ = 1;
};

}  // namespace seamcheck::optimized::cuda::gdn::fused
