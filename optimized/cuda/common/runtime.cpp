#include "optimized/cuda/common/runtime.hpp"

#include <stdexcept>
#include <string>

namespace seamcheck::optimized::cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed while ") + action + ": " +
                           cudaGetErrorString(status));
}

void fill_bytes(void* to, int value, std::size_t bytes, Context& context) {
  if (context.sizing() || bytes == 0) return;
  check(cudaMemsetAsync(to, value, bytes, stream_of(context)), "filling memory");
}

}  // namespace seamcheck::optimized::cuda
