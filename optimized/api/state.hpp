// The inside of a plan. An op's rules are written once, in its signature, so a plan states its
// typed op as a Problem to have it checked and to learn its tensors' shapes. A run reads no names.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "core/backend.hpp"
#include "optimized/api/plan.hpp"
#include "optimized/parallel/rank.hpp"

namespace seamcheck::optimized {

struct UntypedPlan::State {
  struct Slot {
    std::string name;
    const TensorSpec* spec = nullptr;
    std::array<bool, 2> used = {};  // By Pass, as is the next.
    std::array<bool, 2> written = {};
    bool is_scalar = false;
    int64_t alignment = 1;
    uint64_t padding_bits = 0;
  };
  using Body = std::function<void(parallel::Rank&, std::span<const View>)>;

  // `names` lists the op's Tensors, and `saved` those of the forward pass that the backward reads.
  // The problem gets its layout from the pack.
  State(const Kernels& kernels, Problem op, const Pack& pack, std::string_view names,
        std::string_view saved);

  Problem problem;
  parallel::Setup setup;
  bool moves_rows = false;
  std::vector<Slot> slots;
  std::vector<View> dense;
  std::array<Body, 2> bodies;  // By Pass, as is the next.
  std::array<std::size_t, 2> workspace_bytes = {};
};

// The typed plan for the op that `problem` names, with its sizes and options.
UntypedPlan plan_by_name(const Kernels& kernels, const Problem& problem, const Pack& pack);

// Those that they list, and those that all kernels have.
Features features_of(const Kernels& kernels);

// Throws InvalidInput unless the memory is aligned as a Context needs.
void check_buffer(const char* name, const void* memory, std::size_t bytes);

// As a plan takes the tensor. Weights and states are taken to be dense.
View view_for(const TensorSpec& spec, const TensorRef& tensor, Format format);

}  // namespace seamcheck::optimized
