#include "optimized/parallel/backend.hpp"

#include <algorithm>
#include <utility>

#include "core/plugin.h"
#include "optimized/parallel/checks.hpp"
#include "optimized/parallel/passes.hpp"

namespace seamcheck::optimized {
namespace {

constexpr uint32_t kFlags = SEAMCHECK_STRIDED_TENSORS | SEAMCHECK_ZERO_PADDING |
                            SEAMCHECK_DETERMINISTIC | SEAMCHECK_SCHEMES;

// Tensor-core kernels load rows 16 bytes at a time.
constexpr int64_t kCudaRowAlignment = 16;

class KernelBackend : public Backend {
 public:
  KernelBackend(std::string name, Kernels kernels, uint32_t flags)
      : name_(std::move(name)), kernels_(std::move(kernels)), flags_(flags) {}

  std::string name() const override { return name_; }
  uint32_t flags() const override { return flags_; }

  void check_support(const Call& call) const override {
    check_call(kernels_, call);
    parallel::check_complete(call);
    const bool takes_any_rows = call.problem.signature().moves_rows || call.problem.op == "conv1d";
    if ((flags_ & SEAMCHECK_CUDA_TENSORS) != 0 && !takes_any_rows) {
      parallel::check_row_alignment(call, kCudaRowAlignment);
    }
  }

  std::size_t workspace_bytes(const Call& call) const override {
    const std::size_t forward = pass_workspace_bytes(kernels_, call, Pass::forward);
    if (!call.problem.gradients) return forward;
    return std::max(forward, pass_workspace_bytes(kernels_, call, Pass::backward));
  }

  void run(Call& call) const override {
    check_support(call);
    run_pass(kernels_, call, Pass::forward);
    if (call.problem.gradients) run_pass(kernels_, call, Pass::backward);
  }

 private:
  std::string name_;
  Kernels kernels_;
  uint32_t flags_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(std::string name, Kernels kernels, uint32_t extra_flags) {
  return std::make_unique<KernelBackend>(std::move(name), std::move(kernels), kFlags | extra_flags);
}

}  // namespace seamcheck::optimized
