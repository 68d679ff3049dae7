// The head sizes that the kernels are compiled for. Any other runs on the next larger pair: the
// copy engine fills the missing columns with zeros, and they are not stored.
#pragma once

#include <algorithm>

#include "optimized/cuda/common/dispatch.cuh"

namespace seamcheck::optimized::cuda::hopper {

constexpr int kLargestDim = 256;

// Calls body(T{}, a null pointer to Layout<kDim, kDimV>). Kernels for rarer options have only
// kFewSizes, which keeps the build short.
template <template <int, int> class Layout, bool kFewSizes, class Arguments, class Body>
void dispatch_head_sizes(const Arguments& arguments, Body body) {
  dispatch_dtype(arguments.q.dtype, [&](auto zero) {
    const int dim = std::max(arguments.q.dim, arguments.v.dim);
    if (dim <= 64) return body(zero, std::add_pointer_t<Layout<64, 64>>{});
    if constexpr (!kFewSizes) {
      if (dim <= 96) return body(zero, std::add_pointer_t<Layout<96, 96>>{});
      if (dim > 128 && dim <= 192 && arguments.v.dim <= 128) {
        return body(zero, std::add_pointer_t<Layout<192, 128>>{});
      }
    }
    if (dim <= 128) return body(zero, std::add_pointer_t<Layout<128, 128>>{});
    body(zero, std::add_pointer_t<Layout<kLargestDim, kLargestDim>>{});
  });
}

}  // namespace seamcheck::optimized::cuda::hopper
