// The scans that give no outputs. The two directions are independent and one of them seldom fills
// the card, so they share a launch.
#include "seamcheck/optimized/cuda/gdn/scan_backward.cuh"
#include "seamcheck/optimized/cuda/gdn/scan_forward.cuh"

namespace seamcheck::optimized::cuda::gdn {
namespace {

template <class T, int kKeys>
__global__ void __launch_bounds__(kScanThreads)
    carry_both_ways(const __grid_constant__ Job<T> job, uint32_t backward_blocks) {
  if (blockIdx.x < backward_blocks) {
    carry_gradient<T, kKeys>(job, blockIdx.x);
  } else {
    carry_state<T, kKeys, false>(job, blockIdx.x - backward_blocks);
  }
}

}  // namespace

template <class T>
void scan_states(const Job<T>& job, Context& context) {
  const auto blocks = [&](Direction way) { return job.scans[way].solver ? scan_blocks(job) : 0; };
  dispatch_head_size(job.key_dim, [&](auto keys) {
    constexpr int kKeys = decltype(keys)::value;
    launch(carry_both_ways<T, kKeys>,
           {blocks(kForward) + blocks(kBackward), kScanThreads, sizeof(ScanShared<T, kKeys>)},
           context, job, static_cast<uint32_t>(blocks(kBackward)));
  });
}

template void scan_states(const Job<bf16>&, Context&);
template void scan_states(const Job<fp16>&, Context&);

}  // namespace seamcheck::optimized::cuda::gdn
