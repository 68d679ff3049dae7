#include "optimized/c/pass_plan.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "optimized/api/state.hpp"

namespace seamcheck::optimized::c {

PassPlan::PassPlan(const Kernels& kernels, const Problem& problem, const Pack& pack, Pass pass,
                   const std::vector<NamedTensor>& tensors)
    : kernels_(kernels),
      plan_(plan_by_name(kernels, problem, pack)),
      pass_(pass),
      views_(plan_.tensors().size()) {
  for (const auto& [name, tensor] : tensors) {
    slots_.push_back(slot_of(name));
    if (slots_.back() < views_.size()) add(problem, slots_.back(), tensor);
  }
  Context sizing;
  std::vector<View> views = views_;
  queue(views, {}, sizing);
  workspace_bytes_ = sizing.peak() + Context::kAlignment;
}

std::size_t PassPlan::slot_of(const std::string& name) const {
  for (std::size_t slot = 0; slot < views_.size(); ++slot) {
    if (plan_.spec(slot) != nullptr && plan_.spec(slot)->name == name) return slot;
  }
  const auto* offsets = std::ranges::find(kOffsetNames, name);
  if (offsets == kOffsetNames.end()) throw Unsupported(fmt::format("no kernel takes {}", name));
  return views_.size() + (offsets - kOffsetNames.begin());
}

bool PassPlan::takes(std::size_t slot, const TensorRef& tensor, const View& view) const {
  const TensorSpec& spec = *plan_.spec(slot);
  const Shape dense = dense_strides(tensor.shape);
  auto bits = reinterpret_cast<std::uintptr_t>(tensor.data);
  for (std::size_t axis = 0; axis < dense.size(); ++axis) {
    if (tensor.shape[axis] < 2 || tensor.strides[axis] == dense[axis]) continue;
    // A stride of 0 would be served, but not by the fastest kernels.
    if (!spec.has_tokens() || axis + 1 == dense.size() || tensor.strides[axis] == 0) return false;
    bits |= tensor.strides[axis] * size_of(tensor.dtype);
  }
  // The plan checks the rows of data. The rest is small, and any kernel may load it in vectors.
  const bool is_data = spec.storage == Storage::data && spec.has_tokens();
  if (!is_data && bits % kernels_.row_alignment != 0) return false;
  std::vector<View> alone(views_.size());
  alone[slot] = view;
  try {
    plan_.check(alone);
  } catch (const Unsupported&) {
    return false;
  }
  return true;
}

void PassPlan::add(const Problem& problem, std::size_t slot, TensorRef tensor) {
  const TensorSpec& spec = *plan_.spec(slot);
  Shape expected = problem.shard_shape(spec);
  // The caller cannot know how many blocks a pack has, and brings at least as many rows.
  if (spec.axis == Axis::block && problem.sharding.ranks() == 1) expected[0] = tensor.shape[0];
  if (spec.axis == Axis::block) tensor.shape[0] = std::min(tensor.shape[0], expected[0]);
  if (tensor.shape != expected) {
    throw InvalidInput(fmt::format("{} has the shape {}, but must have {}", spec.name,
                                   to_string(tensor.shape), to_string(expected)));
  }
  const bool is_empty = element_count(tensor.shape) == 0;  // Its strides then mean nothing.
  if (!is_empty && !takes(slot, tensor, view_for(spec, tensor, problem.layout.format))) {
    copied_.push_back(spec.name);
    tensor.data = nullptr;
    tensor.strides = dense_strides(tensor.shape);
  }
  views_[slot] = view_for(spec, tensor, problem.layout.format);
}

// The tables travel with each run, so that no stream or graph depends on memory of the plan's.
void PassPlan::queue(std::vector<View>& views, Run run, Context& context) const {
  const std::span<const std::byte> tables = plan_.tables();
  auto* copy = context.take<std::byte>(std::ssize(tables));
  if (!context.sizing() && !tables.empty()) {
    kernels_.upload(copy, tables.data(), tables.size(), context);
  }
  run.tables = copy;
  plan_.queue(pass_, views, run, context);
}

void PassPlan::run(void* const* addresses, void* workspace, void* stream,
                   Communicator* communicator) const {
  std::vector<View> views = views_;
  std::array<const int32_t*, kOffsetNames.size()> offsets = {};
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i] < views.size()) {
      views[slots_[i]].data = addresses[i];
    } else {
      offsets[slots_[i] - views.size()] = static_cast<const int32_t*>(addresses[i]);
    }
  }
  const std::size_t bytes = workspace_bytes_ - Context::kAlignment;
  std::size_t room = workspace_bytes_;
  std::align(Context::kAlignment, bytes, workspace, room);
  Context context(workspace, bytes, stream);
  queue(views,
        {.offsets = {offsets[0], offsets[1], offsets[2]},
         .key_offsets = {offsets[3], offsets[4], offsets[5]},
         .workspace = workspace,
         .workspace_bytes = bytes,
         .stream = stream,
         .communicator = communicator},
        context);
}

}  // namespace seamcheck::optimized::c
