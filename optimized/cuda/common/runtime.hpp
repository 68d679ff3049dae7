// Host-side use of the CUDA runtime. Failures throw std::runtime_error.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "optimized/context.hpp"

namespace seamcheck::optimized::cuda {

// What a block may use on sm_86 and sm_89, the least among the cards that we serve.
constexpr std::size_t kMaxSharedBytes = std::size_t{99} * 1024;

inline cudaStream_t stream_of(const Context& context) {
  return static_cast<cudaStream_t>(context.stream());
}

void check(cudaError_t status, const char* action);

// These two work in stream order, never wait for the stream, and do nothing while sizing.
void fill_bytes(void* to, int value, std::size_t bytes, Context& context);
void upload(void* to, const void* from, std::size_t bytes, Context& context);

}  // namespace seamcheck::optimized::cuda
