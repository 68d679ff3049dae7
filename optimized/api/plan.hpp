// The library's front: a plan is made once, and then runs any number of times.
//
//     const Plan plan(cuda_kernels(), AttentionOp{.hq = 8, .hkv = 2, .d = 128, .causal = true},
//                     Capacity{.tokens = 8192, .sequences = 64});
//     AttentionOp::Tensors tensors = plan.tensors();
//     tensors.q.data = q;  // And k, v, o and lse.
//     plan.forward(tensors, {.offsets = {cu_seqlens}, .workspace = workspace,
//                            .workspace_bytes = plan.workspace_bytes(Pass::forward), .stream = s});
#pragma once

#include <array>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <variant>

#include "core/layout.hpp"
#include "core/signature.hpp"
#include "optimized/kernels.hpp"
#include "optimized/ops.hpp"

namespace seamcheck::optimized {

// On one rank, a plan serves every pack that fits its tensors, and reads the offsets on the device.
// Rows that a pack does not fill are padding, and sequences that it does not have are empty.
struct Capacity {
  int64_t tokens = 0;  // The tensors' token axis: T, or S under bshd and sbhd.
  int64_t sequences = 1;
  std::optional<int64_t> longest;  // No sequence is longer. It can save time and workspace.
  Format format = Format::thd;
  std::optional<int64_t> key_tokens, key_longest;  // If the keys have offsets of their own.
};

// Over several ranks the sizes of messages follow the offsets, so a plan serves this pack alone.
struct Shard {
  Layout layout;  // Of the whole.
  Sharding sharding;
  int rank = 0;
  Scheme scheme = Scheme::automatic;
  std::optional<Layout> key_layout;
};

using Pack = std::variant<Capacity, Shard>;

// A Plan that takes its tensors as a list, in the order of the op's Tensors.
class UntypedPlan {
 public:
  struct State;
  explicit UntypedPlan(std::shared_ptr<State> state);

  std::span<const View> tensors() const;
  // Null for an optional tensor that the plan does not have.
  const TensorSpec* spec(std::size_t tensor) const;
  std::span<const std::byte> tables() const;
  std::size_t workspace_bytes(Pass pass) const;

  // Checks those that are present, without their data, and tidies their strides.
  void check(std::span<View> tensors) const;
  // Takes the workspace and the stream from the context, which may be sizing.
  void queue(Pass pass, std::span<View> tensors, const Run& run, Context& context) const;

 private:
  std::shared_ptr<State> state_;
};

template <class Op>
UntypedPlan make_plan(const Kernels& kernels, const Op& op, const Pack& pack);

// Functions throw InvalidInput for a mistake, and Unsupported for what the kernels or the scheme do
// not serve, with the reason. A plan never changes, so threads and streams may share it.
template <class Op>
class Plan {
 public:
  using Tensors = typename Op::Tensors;

  // On CUDA, the card that will run the plan must be the current one.
  Plan(const Kernels& kernels, const Op& op, const Pack& pack)
      : plan_(make_plan(kernels, op, pack)) {}

  // Dense views without data. Set `data` in those that a pass uses, and any strides that differ.
  // Weights and states must stay dense.
  Tensors tensors() const {
    Tensors dense;
    std::memcpy(static_cast<void*>(&dense), plan_.tensors().data(), sizeof dense);
    return dense;
  }

  // For dense tensors and, on one rank, for all with positive strides.
  std::size_t workspace_bytes(Pass pass) const { return plan_.workspace_bytes(pass); }
  // For tensors with these strides.
  std::size_t workspace_bytes(Pass pass, const Tensors& tensors) const {
    return queue(pass, tensors, {}, {});
  }

  // What a plan for a Shard has worked out. Copy it to the device once, for Run::tables.
  std::span<const std::byte> tables() const { return plan_.tables(); }

  // These queue a pass on the stream. They take no device memory, never wait for the device, and do
  // no work on the host that grows with the pack. Every rank must run the same pass.
  void forward(const Tensors& tensors, const Run& run) const {
    queue(Pass::forward, tensors, run, {run.workspace, run.workspace_bytes, run.stream});
  }
  void backward(const Tensors& tensors, const Run& run) const {
    queue(Pass::backward, tensors, run, {run.workspace, run.workspace_bytes, run.stream});
  }

 private:
  std::size_t queue(Pass pass, const Tensors& tensors, const Run& run, Context context) const {
    std::array<View, sizeof(Tensors) / sizeof(View)> list;
    std::memcpy(static_cast<void*>(list.data()), &tensors, sizeof tensors);
    plan_.queue(pass, list, run, context);
    return context.peak();
  }

  UntypedPlan plan_;
};

}  // namespace seamcheck::optimized
