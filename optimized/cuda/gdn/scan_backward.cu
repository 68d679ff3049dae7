// Carries the state's gradient back. That needs neither the values nor the states.
#include "seamcheck/optimized/cuda/gdn/scan.cuh"

namespace seamcheck::optimized::cuda::gdn {
namespace {

template <class T, int kKeys>
__global__ void __launch_bounds__(kScanThreads) carry_gradient(const __grid_constant__ Job<T> job) {
  Scan<T, kKeys, kBackward> scan(job);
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

}  // namespace

template <class T>
void scan_backward(const Job<T>& job, Context& context) {
  dispatch_head_size(job.key_dim, [&](auto keys) {
    constexpr int kKeys = decltype(keys)::value;
    launch(carry_gradient<T, kKeys>, Scan<T, kKeys, kBackward>::grid(job), context, job);
  });
}

template void scan_backward(const Job<bf16>&, Context&);
template void scan_backward(const Job<fp16>&, Context&);

}  // namespace seamcheck::optimized::cuda::gdn
