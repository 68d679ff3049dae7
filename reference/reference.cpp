#include "reference/reference.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "reference/ops.hpp"
#include "reference/placement.hpp"

namespace seamcheck::reference {
namespace {

std::map<std::string, Formula>& formulas() {
  static std::map<std::string, Formula> all = {
#define SEAMCHECK_OP(name) {#name, name},
#include "core/ops/list.def"
#undef SEAMCHECK_OP
  };
  return all;
}

void require_packed(const Problem& problem, const TensorSpec& spec, const TensorMap& inputs) {
  const auto given = inputs.find(spec.name);
  if (given == inputs.end()) {
    throw InvalidInput(fmt::format("the reference of {} needs {}", problem.op, spec.name));
  }
  const Shape shape = packed_shape(problem, spec);
  if (given->second.size() == element_count(shape)) return;
  throw InvalidInput(fmt::format("{} has shape {}, but its packed shape is {}", spec.name,
                                 to_string(given->second.shape()), to_string(shape)));
}

void require_ascending(const std::vector<int64_t>& rows, int64_t total) {
  if (rows.empty()) return;
  const bool ascending =
      std::adjacent_find(rows.begin(), rows.end(), std::greater_equal()) == rows.end();
  if (ascending && rows.front() >= 0 && rows.back() < total) return;
  throw InvalidInput(fmt::format("sampled rows must ascend and lie among the {} tokens", total));
}

}  // namespace

void add_formula(const std::string& op, Formula formula) { formulas()[op] = formula; }

Results evaluate(const Problem& problem, const TensorMap& inputs,
                 const std::optional<Sample>& sample, const Promises& promises) {
  const Signature& signature = problem.signature();
  for (const TensorSpec* spec : problem.inputs()) require_packed(problem, *spec, inputs);
  for (const TensorSpec* spec : problem.outputs()) {
    if (inputs.contains(spec->name)) require_packed(problem, *spec, inputs);
  }
  if (sample && !signature.moves_rows) {
    require_ascending(sample->rows, problem.layout.tokens());
    require_ascending(sample->key_rows, problem.keys().tokens());
  }
  return formulas().at(signature.name)({problem, inputs, sample, promises});
}

}  // namespace seamcheck::reference
