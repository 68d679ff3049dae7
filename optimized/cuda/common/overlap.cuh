// A series of launches that write apart from one another. The first waits for the stream, as any
// launch does. From sm_90 on, the others do not wait for the one before to end.
#pragma once

#include <cuda_runtime.h>

#include "optimized/cuda/common/launch.cuh"

namespace seamcheck::optimized::cuda {

// What a kernel's arguments may hold, less room for a few scalars. Launches cost more as they grow.
constexpr int kLargestArguments = CUDART_VERSION >= 12010 ? 32512 : 3840;

// Every block calls this first.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Every block calls this last, so that the series has ended once its last kernel has.
__device__ __forceinline__ void outlast_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  if (blockIdx.x == gridDim.x - 1) asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class Arguments>
bool can_overlap(void (*kernel)(Arguments)) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "describing a kernel");
  return attributes.ptxVersion >= 90;
}

// As launch(), for a kernel within the default shared memory.
template <class Arguments>
void launch_in_series(void (*kernel)(Arguments), const Grid& grid, bool is_first, Context& context,
                      const Arguments& arguments) {
  if (is_first || context.sizing() || grid.blocks == 0 ||
      grid.blocks > std::numeric_limits<int32_t>::max() || !can_overlap(kernel)) {
    return launch(kernel, grid, context, arguments);
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(static_cast<unsigned>(grid.blocks)),
                                  dim3(grid.threads),
                                  grid.shared_bytes,
                                  stream_of(context),
                                  &overlap,
                                  1};
  check(cudaLaunchKernelEx(&config, kernel, arguments), "launching a kernel");
}

}  // namespace seamcheck::optimized::cuda
