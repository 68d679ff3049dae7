#include "optimized/parallel/checks.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "core/error.hpp"
#include "core/text.hpp"
#include "optimized/context.hpp"

namespace seamcheck::optimized::parallel {
namespace {

std::vector<const TensorSpec*> specs_of(const Problem& problem) {
  std::vector<const TensorSpec*> specs = problem.inputs();
  for (const TensorSpec* output : problem.outputs()) specs.push_back(output);
  return specs;
}

[[noreturn]] void refuse_name(const Problem& problem, const std::string& name) {
  const Signature& signature = problem.signature();
  if (signature.input(name) != nullptr || signature.output(name) != nullptr) {
    throw InvalidInput(fmt::format(
        "'{}' was given, but the problem does not ask for it; see its `extras` and `gradients`",
        name));
  }
  std::vector<std::string> known;
  for (const TensorSpec* spec : specs_of(problem)) known.push_back(spec->name);
  throw InvalidInput(
      fmt::format("{} has no tensor '{}'. {}", problem.op, name, suggestion(name, known)));
}

void check_tensor(const Problem& problem, const TensorSpec& spec, const TensorRef& tensor) {
  if (tensor.dtype != problem.dtype_of(spec)) {
    throw InvalidInput(fmt::format("{} is {}, but must be {}", spec.name, to_string(tensor.dtype),
                                   to_string(problem.dtype_of(spec))));
  }
  if (const Shape expected = problem.shard_shape(spec); tensor.shape != expected) {
    throw InvalidInput(fmt::format("{} has the shape {}, but each rank's must be {}", spec.name,
                                   to_string(tensor.shape), to_string(expected)));
  }
  if (tensor.strides.size() != tensor.shape.size()) {
    throw InvalidInput(fmt::format("{} has {} axes, but {} strides", spec.name, tensor.shape.size(),
                                   tensor.strides.size()));
  }
  if (element_count(problem.row_shape(spec)) > std::numeric_limits<int32_t>::max()) {
    throw Unsupported(fmt::format("a row of {} has 2^31 elements or more", spec.name));
  }
  if (element_count(tensor.shape) == 0) return;
  if (tensor.shape.back() > 1 && tensor.strides.back() != 1) {
    throw Unsupported(fmt::format("the last axis of {} must be dense, but its stride is {}",
                                  spec.name, tensor.strides.back()));
  }
  if (problem.signature().output(spec.name) == nullptr) return;
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    if (tensor.shape[axis] == 1 || tensor.strides[axis] != 0) continue;
    throw InvalidInput(
        fmt::format("the output {} overlaps itself: axis {} has stride 0", spec.name, axis));
  }
}

}  // namespace

void check_tensors(const Call& call) {
  const Problem& problem = call.problem;
  if (call.rank < 0 || call.rank >= problem.sharding.ranks()) {
    throw InvalidInput(
        fmt::format("there is no rank {} among {}", call.rank, problem.sharding.ranks()));
  }
  const std::vector<const TensorSpec*> specs = specs_of(problem);
  for (const auto& [name, tensor] : call.tensors) {
    const auto spec = std::ranges::find(specs, name, &TensorSpec::name);
    if (spec == specs.end()) refuse_name(problem, name);
    check_tensor(problem, **spec, tensor);
  }
}

void check_complete(const Call& call) {
  for (const TensorSpec* spec : specs_of(call.problem)) {
    if (call.tensors.contains(spec->name)) continue;
    throw InvalidInput(fmt::format("{} needs the tensor '{}'", call.problem.op, spec->name));
  }
}

void check_row_alignment(const Call& call, int64_t bytes) {
  for (const TensorSpec* spec : specs_of(call.problem)) {
    const TensorRef& tensor = call.tensors.at(spec->name);
    if (spec->storage != Storage::data || element_count(tensor.shape) == 0) continue;
    bool aligned = reinterpret_cast<std::uintptr_t>(tensor.data) % bytes == 0;
    for (std::size_t axis = 0; axis + 1 < tensor.shape.size(); ++axis) {
      aligned &=
          tensor.shape[axis] == 1 || tensor.strides[axis] * size_of(tensor.dtype) % bytes == 0;
    }
    if (aligned) continue;
    throw Unsupported(fmt::format("the rows of {}, with strides {}, must be aligned to {} bytes",
                                  spec->name, to_string(tensor.strides), bytes));
  }
}

void check_resources(const Call& call) {
  for (const auto& [name, tensor] : call.tensors) {
    if (tensor.data != nullptr || element_count(tensor.shape) == 0) continue;
    throw InvalidInput(fmt::format("{} has no data", name));
  }
  if (reinterpret_cast<std::uintptr_t>(call.workspace) % Context::kAlignment != 0 ||
      (call.workspace == nullptr && call.workspace_bytes > 0)) {
    throw InvalidInput(
        fmt::format("the workspace must be memory aligned to {} bytes", Context::kAlignment));
  }
  const int ranks = call.problem.sharding.ranks();
  if (ranks == 1) return;
  if (call.communicator == nullptr) {
    throw InvalidInput(fmt::format("{} ranks need a communicator", ranks));
  }
  if (call.communicator->size() != ranks || call.communicator->rank() != call.rank) {
    throw InvalidInput(
        fmt::format("the call is for rank {} of {}, but its communicator is rank {} of {}",
                    call.rank, ranks, call.communicator->rank(), call.communicator->size()));
  }
}

}  // namespace seamcheck::optimized::parallel
