// Each op's reference. Inputs are packed, and so are the results.
#pragma once

#include <optional>

#include "reference/reference.hpp"

namespace seamcheck::reference {

struct Request {
  const Problem& problem;
  const TensorMap& inputs;
  const std::optional<Sample>& sample;
  const Promises& promises;
};

#define SEAMCHECK_OP(name) Results name(const Request& request);
#include "core/ops/list.def"
#undef SEAMCHECK_OP

// Gives the values and the limits of an op's outputs.
using Formula = Results (*)(const Request&);

// Part of register_op(), in cases/registry.hpp.
void add_formula(const std::string& op, Formula formula);

}  // namespace seamcheck::reference
