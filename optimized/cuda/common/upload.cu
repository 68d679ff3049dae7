// Host bytes reach the device as the arguments of a kernel. The driver copies those at the launch,
// so there is no staging buffer to guard or wait for, and a captured graph keeps its own copy.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>

#include "seamcheck/optimized/cuda/common/runtime.hpp"

namespace seamcheck::optimized::cuda {
namespace {

constexpr int kThreads = 256;

template <int kBytes>
struct Parcel {
  char* to;
  int size;
  char bytes[kBytes];
};

// These two act only between kernels that were launched to overlap.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <int kBytes>
__global__ void unpack_parcel(const __grid_constant__ Parcel<kBytes> parcel) {
  let_next_kernel_start();
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < parcel.size) parcel.to[i] = parcel.bytes[i];
  // So that the last parcel ends last.
  wait_for_previous_kernel();
}

template <int kBytes>
bool can_overlap() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, unpack_parcel<kBytes>), "describing a kernel");
  return attributes.ptxVersion >= 90;
}

// The first parcel waits for the stream. From sm_90 on, the others do not wait for one another.
template <int kBytes>
void send(char* to, const char* from, std::size_t bytes, Context& context) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const bool overlaps = bytes > 2 * kBytes && can_overlap<kBytes>();
  for (std::size_t done = 0; done < bytes; done += kBytes) {
    const auto size = static_cast<int>(std::min<std::size_t>(kBytes, bytes - done));
    Parcel<kBytes> parcel{to + done, size, {}};
    std::memcpy(parcel.bytes, from + done, size);
    const cudaLaunchConfig_t config{
        dim3((size + kThreads - 1) / kThreads), dim3(kThreads), 0, stream_of(context), &overlap,
        overlaps && done > 0 ? 1U : 0U};
    check(cudaLaunchKernelEx(&config, unpack_parcel<kBytes>, parcel), "uploading a table");
  }
}

}  // namespace

void upload(void* to, const void* from, std::size_t bytes, Context& context) {
  // A launch costs more as its arguments grow. They end at 32 KB, or at 4 KB before CUDA 12.1.
  constexpr int kSmall = 496;
  constexpr int kMedium = 4080;
  constexpr int kLarge = CUDART_VERSION >= 12010 ? 32000 : kMedium;
  if (context.sizing()) return;
  const auto sender = bytes <= kSmall        ? send<kSmall>
                      : bytes <= 2 * kMedium ? send<kMedium>
                                             : send<kLarge>;
  sender(static_cast<char*>(to), static_cast<const char*>(from), bytes, context);
}

}  // namespace seamcheck::optimized::cuda
