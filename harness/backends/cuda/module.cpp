#include "harness/backends/cuda/module.hpp"

#include <cstdio>

#include "core/plugin_bridge.hpp"
#include "optimized/api/backend.hpp"

const SeamcheckBackend* seamcheck_backend() {
  using namespace seamcheck;
  static const ExportedBackend exported(
      optimized::make_backend("cuda", optimized::cuda_kernels(), SEAMCHECK_CUDA_TENSORS));
  return exported.table();
}

const SeamcheckBackend* seamcheck_portable_backend() {
  using namespace seamcheck;
  static const ExportedBackend exported(optimized::make_backend(
      "cuda:portable", optimized::cuda_kernels({.portable = true}), SEAMCHECK_CUDA_TENSORS));
  return exported.table();
}

seamcheck::transport::Device* seamcheck_cuda_device(int index, SeamcheckMessage* message) {
  try {
    return seamcheck::transport::open_cuda_device(index).release();
  } catch (const std::exception& error) {
    std::snprintf(message->text, sizeof message->text, "%s", error.what());
    return nullptr;
  }
}
