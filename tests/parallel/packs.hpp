// One plan on several packs, judged by the reference, on any device.
#pragma once

#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "harness/transport/device.hpp"
#include "optimized/api/plan.hpp"

namespace seamcheck::test {

// An op twice over: typed for the plan, and as a descriptor for the reference.
struct TypedOp {
  template <class Op>
  TypedOp(const Op& op, std::string text)
      : descriptor(std::move(text)),
        plan([op](const optimized::Kernels& kernels, const optimized::Capacity& capacity) {
          return make_plan(kernels, op, capacity);
        }) {}

  std::string descriptor;
  std::function<optimized::UntypedPlan(const optimized::Kernels&, const optimized::Capacity&)> plan;
};

inline std::ostream& operator<<(std::ostream& out, const TypedOp& op) {
  return out << op.descriptor;
}

// What all kernels serve. Hopper's kernels serve these if `head_size` is 128.
std::vector<TypedOp> typed_ops(int64_t head_size);
// The ops and options that kernels must list in Kernels::features.
std::vector<TypedOp> typed_ops_with_features(int64_t head_size);

// Is given the passes once, while the first pack is in place, and returns what repeats them.
using Recorder = std::function<std::function<void()>(const std::function<void()>& passes)>;

// The packs have one format, token axis and number of sequences.
void expect_plan_serves(const TypedOp& op, const std::vector<Layout>& packs,
                        const optimized::Kernels& kernels, transport::Device& device, void* stream,
                        const Recorder& record);

// Lists of such packs: full, ragged, nearly empty and empty ones, with each kind of offsets.
std::vector<std::vector<Layout>> packs_of(int64_t tokens);

}  // namespace seamcheck::test
