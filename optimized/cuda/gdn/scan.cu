// What each direction does with a chunk, and the kernels that run them.
#include "optimized/cuda/common/dispatch.cuh"
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/gdn/scan.cuh"

namespace seamcheck::optimized::cuda::gdn {
namespace {

// Carries the state forward. It gives the outputs on the way, so a forward pass stores no states.
template <class T, int kSlices, bool kOutputs>
__device__ __forceinline__ void carry_state(const Job<T>& job, Role role, uint32_t block) {
  const ScanTask task(job, kForward, role, block);
  Scan<T, kSlices, kForward, kOutputs> scan(job, task);
  scan.run([&](ScanStep<T, kSlices>& step) {
    const Gates& gates = step.stage.gates;

    // r = (I + L beta)^-1 (V - entry K S).
    Strip r;
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      const FragmentA error =
          to_operand<T>(to_accumulator<T>(step.source[j]) * step.gain +
                        scale_columns(step.to_keys[j] * -1.0F, gates.entry + 16 * j));
#pragma unroll
      for (int i = j; i < kBlocks; ++i)
        multiply_add<T>(r[i], error, load_b_kn(step.stage.solver.at(i, j)));
    }

    // The tokens write beta r to the state, where the later ones read it.
    StripOperand written, at_exit;
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      const Accumulator u = scale_columns(r[j], gates.beta + 16 * j);
      written[j] = to_operand<T>(u);
      at_exit[j] = to_operand<T>(scale_columns(u, gates.exit + 16 * j));
    }
    scan.write_state(step.stage.k, at_exit);
    scan.keep_solved(step.chunk, r);

#pragma unroll
    for (int i = 0; kOutputs && i < kBlocks; ++i) {
      Accumulator o = scale_columns(step.to_queries[i], gates.entry + 16 * i);
#pragma unroll
      for (int j = 0; j <= i; ++j)
        multiply_add<T>(o, written[j], load_b_nk(step.stage.scores.at(i, j)));
      store_rows(step.chunk.template at<T>(job.o, 16 * i, task.head) + scan.first_column(),
                 job.o.token_stride, step.chunk.rows() - 16 * i,
                 job.value_dim - scan.first_column(),
                 flipped(to_operand<T>(o * (job.scale * inverse_of_gain(step.gain)))));
    }
  });
}

// Carries the state's gradient back. That needs neither the values nor the states.
template <class T, int kSlices>
__device__ __forceinline__ void carry_gradient(const Job<T>& job, Role role, uint32_t block) {
  const ScanTask task(job, kBackward, role, block);
  Scan<T, kSlices, kBackward, false> scan(job, task);
  scan.run([&](ScanStep<T, kSlices>& step) {
    const Gates& gates = step.stage.gates;
    const float scale = job.scale * step.gain;
    StripOperand read, erased;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      read[i] = to_operand<T>(
          scale_columns(to_accumulator<T>(step.source[i]) * scale, gates.entry + 16 * i));
    }
    scan.write_state(step.stage.q, read);

    // w = (I + beta L)^-T (scale P^T dO + exit K dS).
    Strip w;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      Accumulator from_outputs;
#pragma unroll
      for (int reader = i; reader < kBlocks; ++reader) {
        multiply_add<T>(from_outputs, step.source[reader],
                        load_b_kn(step.stage.scores.at(reader, i)));
      }
      const FragmentA direct =
          to_operand<T>(from_outputs * scale + scale_columns(step.to_keys[i], gates.exit + 16 * i));
#pragma unroll
      for (int j = 0; j <= i; ++j)
        multiply_add<T>(w[j], direct, load_b_nk(step.stage.solver.at(i, j)));
    }

#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      erased[i] = to_operand<T>(
          scale_columns(scale_columns(w[i] * -1.0F, gates.beta + 16 * i), gates.entry + 16 * i));
    }
    scan.write_state(step.stage.k, erased);
    scan.keep_solved(step.chunk, w);
  });
}

template <class T, int kSlices>
__global__ void __launch_bounds__(kScanThreads, 2)
    scan_outputs(const __grid_constant__ Job<T> job) {
  carry_state<T, kSlices, true>(job, Role::whole, blockIdx.x);
}

// These scans are independent and one of them seldom fills the card, so they share a launch: first
// the backward blocks, then the forward ones, and then any that find factors.
template <class T, int kSlices>
__global__ void __launch_bounds__(kScanThreads, 2)
    scan_states(const __grid_constant__ Job<T> job, Role role, uint32_t first_forward,
                uint32_t first_factor) {
  if (blockIdx.x < first_forward) return carry_gradient<T, kSlices>(job, role, blockIdx.x);
  const bool finds_factor = blockIdx.x >= first_factor;
  carry_state<T, kSlices, false>(job, finds_factor ? Role::factor : role,
                                 blockIdx.x - (finds_factor ? first_factor : first_forward));
}

template <class T, int kSlices>
void launch_scan(const Job<T>& job, Goal goal, Context& context) {
  const Role role = goal == Goal::summaries ? Role::offset : Role::whole;
  const auto blocks = [&](Direction way) {
    return job.scans[way].runs ? ScanTask::count(job, role) : 0;
  };
  const int64_t first_forward = blocks(kBackward);
  const int64_t first_factor = first_forward + blocks(kForward);
  const int64_t factors = goal == Goal::summaries ? ScanTask::count(job, Role::factor) : 0;
  static_assert(sizeof(ScanShared<T, kSlices>) <= kMaxSharedBytes);
  const Grid grid{first_factor + factors, kScanThreads, sizeof(ScanShared<T, kSlices>)};
  if (goal == Goal::outputs) return launch(scan_outputs<T, kSlices>, grid, context, job);
  launch(scan_states<T, kSlices>, grid, context, job, role, static_cast<uint32_t>(first_forward),
         static_cast<uint32_t>(first_factor));
}

}  // namespace

template <class T>
void scan(const Job<T>& job, Goal goal, Context& context) {
  dispatch_head_size(job.key_dim, [&](auto keys) {
    launch_scan<T, decltype(keys)::value / kSlice>(job, goal, context);
  });
}

template void scan(const Job<bf16>&, Goal, Context&);
template void scan(const Job<fp16>&, Goal, Context&);

}  // namespace seamcheck::optimized::cuda::gdn
