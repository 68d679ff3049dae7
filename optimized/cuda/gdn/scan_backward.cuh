// Carries the state's gradient back. That needs neither the values nor the states.
#pragma once

#include "seamcheck/optimized/cuda/gdn/scan.cuh"

namespace seamcheck::optimized::cuda::gdn {

template <class T, int kKeys>
__device__ __forceinline__ void carry_gradient(const Job<T>& job, uint32_t block) {
  Scan<T, kKeys, kBackward> scan(job, block);
  scan.run([&](const Chunk& chunk, ScanStage<T, kKeys>& stage, const FragmentA(&d_o)[kBlocks]) {
    const Gates& gates = stage.gates;
    const float scale = job.scale * gates.gain<T>(kBackward);

    Accumulator from_later_chunks[kBlocks];
    scan.read_state(from_later_chunks, stage, scan.state_keeper(chunk));

    // w = (I + beta L)^-T (scale P^T dO + exit K dS), transposed.
    Accumulator w[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      Accumulator from_outputs;
#pragma unroll
      for (int reader = i; reader < kBlocks; ++reader) {
        multiply_add<T>(from_outputs, d_o[reader], load_b_kn(stage.scores.at(reader, i)));
      }
      const FragmentA direct = to_operand<T>(
          from_outputs * scale + scale_columns(from_later_chunks[i], gates.exit + 16 * i));
#pragma unroll
      for (int j = 0; j <= i; ++j) multiply_add<T>(w[j], direct, load_b_kn(stage.solver.at(i, j)));
    }
    scan.keep_solved(chunk, w);

    scan.scale_state(gates.whole_decay());
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const float* entry = gates.entry + 16 * i;
      scan.write_state(stage.q(), i, scale_columns(to_accumulator<T>(d_o[i]) * scale, entry));
      scan.write_state(stage.k(), i,
                       scale_columns(scale_columns(w[i] * -1.0F, gates.beta + 16 * i), entry));
    }
  });
}

}  // namespace seamcheck::optimized::cuda::gdn
