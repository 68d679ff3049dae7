#include "core/ops/ops.hpp"

#include <fmt/core.h>

#include "core/error.hpp"

namespace seamcheck {

namespace {

Signature with_roles(Signature op) {
  for (auto* tensors : {&op.inputs, &op.outputs}) {
    for (TensorSpec& spec : *tensors) {
      const ParameterSpec* first = spec.dims.empty() ? nullptr : op.parameter(spec.dims[0]);
      spec.has_heads = first != nullptr && first->counts_heads;
    }
  }
  return op;
}

// A deque, since problems point into signatures while more are added.
std::deque<Signature>& registered() {
  static std::deque<Signature> all = {
#define SEAMCHECK_OP(name) with_roles(ops::name()),
#include "core/ops/list.def"
#undef SEAMCHECK_OP
  };
  return all;
}

}  // namespace

const std::deque<Signature>& signatures() { return registered(); }

void add_signature(Signature op) {
  for (const Signature& other : signatures()) {
    if (other.name == op.name)
      throw InvalidInput(fmt::format("there is already an op {}", op.name));
  }
  for (const auto* tensors : {&op.inputs, &op.outputs}) {
    for (const TensorSpec& spec : *tensors) {
      for (const std::string& dim : spec.dims) {
        const std::string size = Dim(dim).parameter;
        if (size.empty() || op.parameter(size) != nullptr) continue;
        throw InvalidInput(
            fmt::format("{} has no size '{}', which {} needs", op.name, dim, spec.name));
      }
    }
  }
  registered().push_back(with_roles(std::move(op)));
}

namespace ops {

TensorSpec gradient(TensorSpec of) {
  of.gradient_of = of.name;
  of.name = "d" + of.name;
  of.optional = false;
  of.linear = true;
  return of;
}

void require_head_groups(const Problem& problem, const std::string& dividend,
                         const std::string& divisor) {
  if (problem.integer(dividend) % problem.integer(divisor) == 0) return;
  throw InvalidInput(
      fmt::format("{}={} does not divide {}={}: each key head must serve the same number of heads",
                  divisor, problem.integer(divisor), dividend, problem.integer(dividend)));
}

}  // namespace ops
}  // namespace seamcheck
