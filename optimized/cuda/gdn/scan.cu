// The scans on any card: each warp forms its own products, and reads the keys for itself.
#include "seamcheck/optimized/cuda/common/dispatch.cuh"
#include "seamcheck/optimized/cuda/gdn/scan_kernels.cuh"

namespace seamcheck::optimized::cuda::gdn {
namespace {

struct WarpEngine {
  static constexpr bool kAsynchronous = false;

  // Starts the step's products with the state, those with the keys first, and shows each rounded
  // block of the state to visit(slice, block, fragment).
  template <bool kQueries, class T, int kSlices, class Visit>
  __device__ __forceinline__ static void read(ScanStep<T, kSlices>& step,
                                              const Strip (&state)[kSlices], Visit visit) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const FragmentA left = to_operand<T>(state[slice][block]);
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
          multiply_add<T>(step.to_keys[i], left,
                          load_b_nk(step.stage.k[slice], 16 * i, 16 * block));
          if (!kQueries) continue;
          multiply_add<T>(step.to_queries[i], left,
                          load_b_nk(step.stage.q[slice], 16 * i, 16 * block));
        }
        visit(slice, block, left);
      }
    }
  }

  // Starts state += values keys.
  template <class T, int kSlices>
  __device__ __forceinline__ static void write(Strip (&state)[kSlices], const StripOperand& values,
                                               KeyTiles<T, kSlices>& keys) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
#pragma unroll
      for (int key = 0; key < kSlices * kBlocks; ++key) {
        multiply_add<T>(state[key / kBlocks][key % kBlocks], values[i],
                        load_b_kn(keys[key / kBlocks], 16 * i, 16 * (key % kBlocks)));
      }
    }
  }

  // Waits for all but the latest `kPending` products, one of which gave `result`.
  template <int kPending>
  __device__ static void wait(Strip& /*result*/) {}

  // Shows this thread's landed copies to the products.
  __device__ static void publish_copies() {}
};

}  // namespace

template <class T>
void scan(const Job<T>& job, Goal goal, Context& context) {
  dispatch_head_size(job.key_dim, [&](auto keys) {
    launch_scan<T, decltype(keys)::value / kSlice, WarpEngine>(job, goal, context);
  });
}

template void scan(const Job<bf16>&, Goal, Context&);
template void scan(const Job<fp16>&, Goal, Context&);

}  // namespace seamcheck::optimized::cuda::gdn
