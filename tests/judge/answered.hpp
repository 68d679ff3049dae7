// Calls that the reference has answered, for tests of what the judge says about outputs alone.
#pragma once

#include <string>

#include "cases/fill.hpp"
#include "reference/placement.hpp"
#include "reference/reference.hpp"

namespace seamcheck {

// From packed inputs. The results are rounded to their types, and padding is 0.
inline Observation answered(const Problem& problem, const TensorMap& inputs) {
  const auto whole = [&](const TensorSpec& spec, const Tensor& packed) {
    return spec.has_tokens() ? reference::Placement(problem, spec).unpack(packed, 0) : packed;
  };
  Observation call{.problem = problem};
  for (const TensorSpec* spec : problem.inputs()) {
    call.inputs[spec->name] = whole(*spec, inputs.at(spec->name));
  }
  for (const auto& [name, expected] : reference::evaluate(problem, inputs)) {
    const TensorSpec& spec = *problem.signature().output(name);
    call.outputs[name] = {whole(spec, expected.value.converted(problem.dtype_of(spec)))};
  }
  return call;
}

inline Observation sound_call(const std::string& descriptor) {
  const Case c = parse_case(descriptor);
  return answered(c.problem, make_inputs(c));
}

}  // namespace seamcheck
