// The scan of a forward pass.
#include "seamcheck/optimized/cuda/gdn/scan_forward.cuh"

namespace seamcheck::optimized::cuda::gdn {
namespace {

template <class T, int kKeys>
__global__ void __launch_bounds__(kScanThreads)
    carry_with_outputs(const __grid_constant__ Job<T> job) {
  carry_state<T, kKeys, true>(job, blockIdx.x);
}

}  // namespace

template <class T>
void scan_outputs(const Job<T>& job, Context& context) {
  dispatch_head_size(job.key_dim, [&](auto keys) {
    constexpr int kKeys = decltype(keys)::value;
    launch(carry_with_outputs<T, kKeys>,
           {scan_blocks(job), kScanThreads, sizeof(ScanShared<T, kKeys>)}, context, job);
  });
}

template void scan_outputs(const Job<bf16>&, Context&);
template void scan_outputs(const Job<fp16>&, Context&);

}  // namespace seamcheck::optimized::cuda::gdn
