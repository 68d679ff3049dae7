#include "harness/judge/verdict.hpp"

#include <algorithm>

namespace seamcheck {

std::string to_string(Status status) {
  constexpr const char* kNames[] = {"pass", "fail", "unsupported", "error", "refused", "known"};
  return kNames[static_cast<int>(status)];
}

std::string to_string(Check check) {
  constexpr const char* kNames[] = {
      "value",         "output_padding",   "nan_padding",  "finite_padding", "guard_band",
      "input_changed", "isolation",        "causality",    "repeat",         "history",
      "split",         "accepted_invalid", "refused_valid"};
  return kNames[static_cast<int>(check)];
}

double Verdict::worst_ratio() const {
  double worst = 0;
  for (const auto& [tensor, ratio] : ratios) worst = std::max(worst, ratio);
  return worst;
}

std::string Verdict::kind() const {
  if (findings.empty()) return op + " " + to_string(status);
  const Finding& first = findings[0];
  return op + " " + to_string(first.check) + (first.tensor.empty() ? "" : " of " + first.tensor);
}

void Summary::add(const Verdict& verdict) {
  int64_t* const counts[] = {&pass, &fail, &unsupported, &error, &refused, &known};
  ++*counts[static_cast<int>(verdict.status)];
  invalid_cases += verdict.is_invalid_case ? 1 : 0;
  // A known crash compared nothing.
  const bool was_compared = verdict.status == Status::known && !verdict.ratios.empty();
  with_evidence += verdict.has_evidence || was_compared ? 1 : 0;
}

bool Summary::lacks_evidence() const {
  const bool all_are_invalid = invalid_cases == pass + fail + unsupported + error + refused + known;
  return all_are_invalid ? pass + known == 0 : with_evidence == 0;
}

int Summary::exit_code() const {
  if (fail + error > 0 || has_stale_known) return 1;
  return refused > 0 || interrupted || lacks_evidence() ? 2 : 0;
}

Summary Report::summary() const {
  Summary counts{.has_stale_known = !stale_known.empty(), .interrupted = interrupted};
  for (const Verdict& verdict : verdicts) counts.add(verdict);
  return counts;
}

std::vector<std::vector<const Verdict*>> Report::failure_groups() const {
  std::vector<std::vector<const Verdict*>> groups;
  std::map<std::string, std::size_t> group_of;
  for (const Verdict& verdict : verdicts) {
    if (!verdict.failed()) continue;
    // Files come from different implementations, so each stands alone, as a model's ways do.
    const bool stands_alone = backend.empty() || verdict.op == kModelOp;
    const char* rounding = verdict.diagnosis.cause_id == "precision" ? ", imprecise" : "";
    const auto [entry, is_new] =
        group_of.emplace(stands_alone ? verdict.name : verdict.kind() + rounding, groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].push_back(&verdict);
  }
  return groups;
}

}  // namespace seamcheck
