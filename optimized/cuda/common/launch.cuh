#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <stdexcept>

#include "optimized/cuda/common/runtime.hpp"

namespace seamcheck::optimized::cuda {

// Grids have one axis, since the other two end at 65,535.
struct Grid {
  int64_t blocks = 0;
  int threads = 0;
  std::size_t shared_bytes = 0;
};

// Queues `kernel` on the context's stream. It does nothing while sizing, or for no blocks.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Grid& grid, Context& context,
            const Arguments&... arguments) {
  if (context.sizing() || grid.blocks == 0) return;
  if (grid.blocks > std::numeric_limits<int32_t>::max()) {
    throw std::length_error("a CUDA kernel needs more blocks than a grid holds");
  }
  constexpr std::size_t kDefaultSharedBytes = std::size_t{48} * 1024;
  if (grid.shared_bytes > kDefaultSharedBytes) {
    // The limit is shared by all threads, so it must not follow the size of this launch.
    const auto limit = static_cast<int>(std::max(grid.shared_bytes, kMaxSharedBytes));
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
          "raising a kernel's shared memory");
  }
  const auto blocks = static_cast<unsigned>(grid.blocks);
  kernel<<<blocks, grid.threads, grid.shared_bytes, stream_of(context)>>>(arguments...);
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace seamcheck::optimized::cuda
