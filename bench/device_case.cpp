#include "bench/device_case.hpp"

#include <algorithm>

#include "cases/fill.hpp"
#include "reference/placement.hpp"

namespace seamcheck::bench {

using optimized::Pass;

Call dense_call(const Problem& problem, int rank) {
  Call call{.problem = problem, .rank = rank};
  for (const auto& specs : {problem.inputs(), problem.outputs()}) {
    for (const TensorSpec* spec : specs) {
      const Shape shape = problem.shard_shape(*spec);
      call.tensors[spec->name] = {nullptr, problem.dtype_of(*spec), shape, dense_strides(shape)};
    }
  }
  return call;
}

DeviceCase::DeviceCase(Platform& platform, const Case& c, const TensorMap& inputs)
    : platform_(platform), memory_(platform.device()) {
  for (int rank = 0; rank < c.problem.sharding.ranks(); ++rank) allocate_call(c.problem, rank);
  for (const TensorSpec* spec : c.problem.inputs()) upload(c, *spec, inputs.at(spec->name));
  time(Pass::forward);
  if (c.problem.gradients) time(Pass::backward);
}

void DeviceCase::allocate_call(const Problem& problem, int rank) {
  Call& call = calls_.emplace_back(dense_call(problem, rank));
  for (auto& [name, tensor] : call.tensors) {
    tensor.data = memory_.allocate(element_count(tensor.shape) * size_of(tensor.dtype));
  }
  const optimized::CallPlan& plan = plans_.emplace_back(platform_.kernels(), call);
  call.workspace_bytes =
      std::max(plan.workspace_bytes(call, Pass::forward),
               problem.gradients ? plan.workspace_bytes(call, Pass::backward) : 0);
  call.workspace = memory_.allocate(call.workspace_bytes);
  plan.upload(call);
  platform_.device().synchronize(call.stream);
}

void DeviceCase::upload(const Case& c, const TensorSpec& spec, const Tensor& packed) {
  const auto give = [&](Call& call, const Tensor& tensor) {
    memory_.copy(call.tensors.at(spec.name).data, tensor.data(), tensor.bytes());
  };
  if (!spec.has_tokens()) {
    for (Call& call : calls_) give(call, packed);
    return;
  }
  const reference::Placement placement(c.problem, spec);
  const Tensor whole = placement.unpack(packed, poison_value(c, spec));
  for (Call& call : calls_) give(call, spec.whole ? whole : placement.shard(whole, call.rank));
}

Timing DeviceCase::time(Pass pass) {
  return platform_.time(static_cast<int>(calls_.size()),
                        [&](Communicator& communicator, void* stream) {
                          Call& call = calls_[communicator.rank()];
                          call.communicator = &communicator;
                          call.stream = stream;
                          plans_[call.rank].run(call, pass);
                        });
}

std::size_t DeviceCase::workspace_bytes(Pass pass) const {
  std::size_t most = 0;
  for (const Call& call : calls_)
    most = std::max(most, plans_[call.rank].workspace_bytes(call, pass));
  return most;
}

Tensor DeviceCase::last_rows(const std::string& name, int64_t count) {
  const TensorRef& tensor = calls_[0].tensors.at(name);
  const int leading = calls_[0].problem.layout.format == Format::thd ? 1 : 2;
  const int64_t width = tensor.strides[leading - 1];
  const int64_t rows = width > 0 ? element_count(tensor.shape) / width : 0;
  Tensor result(tensor.dtype, {std::min(count, rows), width});
  const auto* end =
      static_cast<const std::byte*>(tensor.data) + rows * width * size_of(tensor.dtype);
  memory_.copy(result.data(), end - result.bytes(), result.bytes());
  return result;
}

}  // namespace seamcheck::bench
