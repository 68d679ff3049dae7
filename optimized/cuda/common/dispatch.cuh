// From run-time types and sizes to template arguments.
#pragma once

#include <type_traits>

#include "core/error.hpp"
#include "optimized/cuda/common/numbers.cuh"

namespace seamcheck::optimized::cuda {

// Calls body(T{}), with T = bf16 or fp16.
template <class Body>
void dispatch_dtype(DType dtype, Body&& body) {
  if (dtype == DType::bf16) return body(bf16{});
  if (dtype == DType::fp16) return body(fp16{});
  throw Unsupported("the CUDA kernels compute in bf16 and fp16 only");
}

// Calls body(std::integral_constant<int, N>{}), with `size` rounded up to N = 64, 128 or 256.
template <class Body>
void dispatch_head_size(int size, Body&& body) {
  if (size <= 64) return body(std::integral_constant<int, 64>{});
  if (size <= 128) return body(std::integral_constant<int, 128>{});
  if (size <= 256) return body(std::integral_constant<int, 256>{});
  throw Unsupported("the CUDA kernels serve head sizes up to 256");
}

}  // namespace seamcheck::optimized::cuda
