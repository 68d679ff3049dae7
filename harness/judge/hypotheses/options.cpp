// An option was dropped, turned round or off by one, or an optional input was not read.
#include <fmt/core.h>

#include <algorithm>

#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

std::vector<Value> near_values(const Problem& problem, const ParameterSpec& spec) {
  using Kind = ParameterSpec::Kind;
  std::vector<Value> values = {spec.derive != nullptr ? spec.derive(problem) : spec.fallback};
  if (spec.kind == Kind::flag) values.emplace_back(int64_t{1});
  if (spec.kind == Kind::real) values.emplace_back(1.0);
  if (spec.kind == Kind::word) values.assign(spec.choices.begin(), spec.choices.end());
  if (spec.kind == Kind::integer) {
    const int64_t given = std::clamp(problem.integer(spec.name), -kMaxRows, kMaxRows);
    values.insert(values.end(), {given - 1, given + 1, -given});
  }
  std::erase(values, problem.value(spec.name));
  values.erase(std::unique(values.begin(), values.end()), values.end());
  return values;
}

bool keeps_shapes(const Problem& a, const Problem& b) {
  const auto same = [&](const TensorSpec* spec) {
    return a.whole_shape(*spec) == b.whole_shape(*spec);
  };
  return std::ranges::all_of(a.inputs(), same) && std::ranges::all_of(a.outputs(), same);
}

// Its own gradient may then be anything, and is no sign of this.
bool passes_without(const Evidence& evidence, const std::string& input) {
  Observation restated = evidence.observation;
  restated.problem.extras.erase(input);
  restated.inputs.erase(input);
  std::vector<OutputErrors> errors = evidence.errors;
  std::erase_if(errors, [&](const OutputErrors& one) { return one.spec->gradient_of == input; });
  return std::ranges::any_of(errors, &OutputErrors::failed) &&
         keeps_shapes(restated.problem, evidence.observation.problem) &&
         passes({evidence.observation, evidence.geometry, evidence.results, errors}, restated);
}

}  // namespace

void add_option_hypotheses(Hypotheses& list, const Evidence& evidence) {
  const Problem& problem = evidence.observation.problem;
  for (const TensorSpec* spec : problem.inputs()) {
    if (!spec->optional) continue;
    list.push_back({"input_ignored", fmt::format("the input {} is ignored", spec->name),
                    [&, spec] { return passes_without(evidence, spec->name); }});
  }
  for (const ParameterSpec& spec : problem.signature().parameters) {
    if (spec.kind == ParameterSpec::Kind::size) continue;
    for (const Value& value : near_values(problem, spec)) {
      const auto* integer = std::get_if<int64_t>(&value);
      if (integer != nullptr && *integer < spec.minimum) continue;
      list.push_back({"other_option",
                      fmt::format("the outputs are those of {0}={1}, but the case has {0}={2}",
                                  spec.name, to_string(value), problem.word(spec.name)),
                      [&, value] {
                        Observation restated = evidence.observation;
                        restated.problem.parameters[spec.name] = value;
                        return keeps_shapes(problem, restated.problem) &&
                               passes(evidence, restated);
                      }});
    }
  }
}

}  // namespace seamcheck::judge
