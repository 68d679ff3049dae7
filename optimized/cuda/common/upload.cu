// Host bytes reach the device as the arguments of a kernel. The driver copies those at the launch,
// so there is no staging buffer to guard or wait for, and a captured graph keeps its own copy.
#include <algorithm>
#include <cstring>

#include "optimized/cuda/common/overlap.cuh"

namespace seamcheck::optimized::cuda {
namespace {

constexpr int kThreads = 256;

template <int kBytes>
struct InlineArguments {
  char* to;
  int size;
  char bytes[kBytes];
};

template <int kBytes>
__global__ void copy_inline_bytes(const __grid_constant__ InlineArguments<kBytes> inlined) {
  let_next_kernel_start();
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < inlined.size) inlined.to[i] = inlined.bytes[i];
  outlast_previous_kernel();
}

template <int kBytes>
void send(char* to, const char* from, std::size_t bytes, Context& context) {
  for (std::size_t done = 0; done < bytes; done += kBytes) {
    const auto size = static_cast<int>(std::min<std::size_t>(kBytes, bytes - done));
    InlineArguments<kBytes> inlined{to + done, size, {}};
    std::memcpy(inlined.bytes, from + done, size);
    launch_in_series(copy_inline_bytes<kBytes>, {(size + kThreads - 1) / kThreads, kThreads},
                     done == 0, context, inlined);
  }
}

}  // namespace

void upload(void* to, const void* from, std::size_t bytes, Context& context) {
  constexpr int kSmall = 496;
  constexpr int kMedium = 4080;
  if (context.sizing()) return;
  const auto sender = bytes <= kSmall        ? send<kSmall>
                      : bytes <= 2 * kMedium ? send<kMedium>
                                             : send<kLargestArguments>;
  sender(static_cast<char*>(to), static_cast<const char*>(from), bytes, context);
}

}  // namespace seamcheck::optimized::cuda
