#include "optimized/c/device.hpp"
#include "optimized/cuda/common/runtime.hpp"

namespace seamcheck::optimized::c {

Kernels device_kernels() { return cuda_kernels(); }

// Also for the current card: autograd's threads may have no context yet, and tensor maps need one.
void use_device(int card, int /*threads*/) {
  cuda::check(cudaSetDevice(card), "choosing the card");
}

}  // namespace seamcheck::optimized::c
