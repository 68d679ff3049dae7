#include "harness/judge/diagnose.hpp"

#include <algorithm>
#include <map>

#include "harness/judge/hypothesis.hpp"
#include "harness/judge/stopwatch.hpp"

namespace seamcheck::judge {
namespace {

// After this, most hypotheses are no longer tried.
constexpr double kSearchSeconds = 8;

Hypotheses hypotheses_for(const Evidence& evidence) {
  using Add = void (*)(Hypotheses&, const Evidence&);
  static const std::map<std::string, std::vector<Add>> by_op = {
      {"partition", {add_partition_hypotheses}},
      {"roll", {add_roll_hypotheses}},
      {"attention", {add_attention_hypotheses}},
      {"qsa_select", {add_selection_hypotheses}},
      {"qsa_attention", {add_attention_hypotheses, add_sparse_attention_hypotheses}},
      {"qsa",
       {add_selection_hypotheses, add_attention_hypotheses, add_sparse_attention_hypotheses}},
      {"gdn", {add_gdn_hypotheses}},
      {"conv1d", {add_conv1d_hypotheses}},
      {"rope", {add_rope_hypotheses}},
      {"loss", {add_loss_hypotheses}}};
  Hypotheses list;
  if (const auto own = by_op.find(evidence.observation.problem.op); own != by_op.end()) {
    for (const Add add : own->second) add(list, evidence);
  }
  add_layout_hypotheses(list, evidence);
  add_option_hypotheses(list, evidence);
  add_value_hypotheses(list, evidence);
  if (evidence.observation.problem.op == "attention") add_single_key_hypotheses(list, evidence);
  add_precision_hypotheses(list, evidence);
  return list;
}

// Forward and backward are separate code, so a mistake in one need not explain the other.
Observation without_sound_pass(Observation observation, const std::vector<OutputErrors>& errors) {
  for (const OutputErrors& output : errors) {
    const bool pass_is_sound = std::ranges::none_of(errors, [&](const OutputErrors& other) {
      return other.failed() && other.spec->is_gradient() == output.spec->is_gradient();
    });
    if (pass_is_sound && !output.spec->feeds_reference)
      observation.outputs.erase(output.spec->name);
  }
  return observation;
}

}  // namespace

Diagnosis diagnose(const Observation& observation, const Geometry& geometry,
                   const reference::Results& results, const std::vector<OutputErrors>& errors) {
  if (std::ranges::none_of(errors, &OutputErrors::failed)) return {};
  const Observation suspect = without_sound_pass(observation, errors);
  const Evidence evidence{suspect, geometry, results, errors};
  Diagnosis diagnosis{.where = locate(evidence), .moved = trace_moves(evidence)};
  const bool sampled = std::ranges::any_of(
      results, [](const auto& result) { return result.second.rows.has_value(); });
  const Stopwatch stopwatch;
  for (const Hypothesis& hypothesis : hypotheses_for(evidence)) {
    if (!hypothesis.is_always_tried && (sampled || stopwatch.seconds() > kSearchSeconds)) continue;
    if (!hypothesis.holds()) continue;
    diagnosis.cause = hypothesis.cause;
    diagnosis.cause_id = hypothesis.id;
    break;
  }
  return diagnosis;
}

}  // namespace seamcheck::judge
