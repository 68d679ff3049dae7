// Carries the state forward. It gives the outputs on the way, so a forward pass stores no states;
// without outputs it can keep S and r for the gradients.
#pragma once

#include "seamcheck/optimized/cuda/gdn/scan.cuh"

namespace seamcheck::optimized::cuda::gdn {

template <class T, int kKeys, bool kOutputs>
__device__ __forceinline__ void carry_state(const Job<T>& job, uint32_t block) {
  Scan<T, kKeys, kForward> scan(job, block);
  scan.run([&](const Chunk& chunk, ScanStage<T, kKeys>& stage, const FragmentA(&v)[kBlocks]) {
    const Gates& gates = stage.gates;
    const float gain = gates.gain<T>(kForward);

    // What the state answers to the keys, transposed, and to the queries.
    Accumulator predicted[kBlocks], o[kBlocks];
    if constexpr (kOutputs) {
      scan.read_state(predicted, stage, [&](int key, const FragmentA& state) {
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
          multiply_add<T>(o[i], load_a_mk(stage.q(), 16 * i, 16 * key), transposed(state));
        }
      });
    } else {
      scan.read_state(predicted, stage, scan.state_keeper(chunk));
    }

    // r = (I + L beta)^-1 (V - entry K S).
    Accumulator r[kBlocks];
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      const FragmentA error =
          to_operand<T>(to_accumulator<T>(v[j]) * gain +
                        scale_columns(predicted[j] * -1.0F, gates.entry + 16 * j));
#pragma unroll
      for (int i = j; i < kBlocks; ++i)
        multiply_add<T>(r[i], error, load_b_nk(stage.solver.at(i, j)));
    }
    if constexpr (!kOutputs) scan.keep_solved(chunk, r);

    // The tokens write beta r to the state, where the later ones read it.
    scan.scale_state(gates.whole_decay());
#pragma unroll
    for (int i = 0; kOutputs && i < kBlocks; ++i) o[i] = scale_rows(o[i], gates.entry + 16 * i);
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      const Accumulator written = scale_columns(r[j], gates.beta + 16 * j);
      if constexpr (kOutputs) {
        const FragmentB right = transposed(to_operand<T>(written));
#pragma unroll
        for (int i = j; i < kBlocks; ++i)
          multiply_add<T>(o[i], load_a_mk(stage.scores.at(i, j)), right);
      }
      scan.write_state(stage.k(), j, scale_columns(written, gates.exit + 16 * j));
      if constexpr (kOutputs) {
        store_rows(chunk.at<T>(job.o, 16 * j, scan.head()) + scan.first_column(),
                   job.o.token_stride, chunk.rows() - 16 * j, job.value_dim - scan.first_column(),
                   o[j] * (job.scale * inverse_of_gain(gain)));
      }
    }
  });
}

}  // namespace seamcheck::optimized::cuda::gdn
