#include "optimized/api/backend.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "core/plugin.h"
#include "optimized/api/passes.hpp"
#include "optimized/api/state.hpp"

namespace seamcheck::optimized {
namespace {

constexpr uint32_t kFlags = SEAMCHECK_STRIDED_TENSORS | SEAMCHECK_ZERO_PADDING |
                            SEAMCHECK_DETERMINISTIC | SEAMCHECK_SCHEMES;

// A ring's plan keeps a table for each step, and the judge's ranks may all share one host.
void check_ring_tables(const Problem& problem) {
  constexpr double kBytesPerPiece = 160;
  const std::vector<Scheme>& schemes = problem.signature().schemes;
  if (std::ranges::count(schemes, Scheme::ring) == 0 ||
      (problem.scheme != Scheme::automatic && problem.scheme != Scheme::ring)) {
    return;
  }
  const double ranks = problem.sharding.ranks();
  const double pieces = ranks * ranks * static_cast<double>(problem.layout.sequences());
  if (kBytesPerPiece * pieces <= static_cast<double>(memory_limit())) return;
  throw Unsupported("a ring's tables for so many ranks and sequences would not fit in memory");
}

class KernelBackend : public Backend {
 public:
  KernelBackend(std::string name, Kernels kernels, uint32_t flags)
      : name_(std::move(name)), kernels_(std::move(kernels)), flags_(flags) {}

  std::string name() const override { return name_; }
  uint32_t flags() const override { return flags_; }
  Features features() const override { return features_of(kernels_); }

  void check_support(const Call& call) const override { plan_for(call); }

  std::size_t workspace_bytes(const Call& call) const override {
    const CallPlan plan(kernels_, call);
    const std::size_t forward = plan.workspace_bytes(call, Pass::forward);
    if (!call.problem.gradients) return forward;
    return std::max(forward, plan.workspace_bytes(call, Pass::backward));
  }

  void run(Call& call) const override {
    const CallPlan plan = plan_for(call);
    plan.upload(call);
    plan.run(call, Pass::forward);
    if (call.problem.gradients) plan.run(call, Pass::backward);
  }

 private:
  CallPlan plan_for(const Call& call) const {
    check_ring_tables(call.problem);
    CallPlan plan(kernels_, call);
    for (const auto& specs : {call.problem.inputs(), call.problem.outputs()}) {
      for (const TensorSpec* spec : specs) {
        if (call.tensors.contains(spec->name)) continue;
        throw InvalidInput(call.problem.op + " needs the tensor '" + spec->name + "'");
      }
    }
    return plan;
  }

  std::string name_;
  Kernels kernels_;
  uint32_t flags_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(std::string name, Kernels kernels, uint32_t extra_flags) {
  return std::make_unique<KernelBackend>(std::move(name), std::move(kernels), kFlags | extra_flags);
}

}  // namespace seamcheck::optimized
