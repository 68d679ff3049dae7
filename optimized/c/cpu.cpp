#include <omp.h>

#include "optimized/c/device.hpp"

namespace seamcheck::optimized::c {

Kernels device_kernels() { return cpu_kernels(); }

void use_device(int /*card*/, int threads) {
  if (threads > 0) omp_set_num_threads(threads);
}

}  // namespace seamcheck::optimized::c
