#include "harness/judge/support.hpp"

#include <fmt/core.h>

#include "cases/fitting.hpp"
#include "core/plugin.h"
#include "harness/judge/staging.hpp"

namespace seamcheck {

std::optional<Outcome> undeclared_need(const BackendInfo& info, const Case& c) {
  const auto unsupported = [](std::string reason) {
    return Outcome{Outcome::Kind::unsupported, std::move(reason)};
  };
  if (const auto feature = missing_feature(c.problem, info.features)) {
    return unsupported("the backend does not take " + *feature);
  }
  if (c.problem.sharding.ranks() > info.max_ranks) {
    return unsupported(
        fmt::format("the case needs more ranks than the {} at hand", info.max_ranks));
  }
  if (c.memory != Memory::dense && (info.flags & SEAMCHECK_STRIDED_TENSORS) == 0) {
    return unsupported("the backend takes dense tensors only");
  }
  return std::nullopt;
}

Outcome ask_support(Executor& executor, const Case& c) {
  if (const std::optional<Outcome> outcome = undeclared_need(executor.info(), c)) return *outcome;
  const judge::Geometry geometry(c.problem);
  return executor.supports(judge::Staging(c, geometry, judge::Prefill::nan).job());
}

std::vector<Case> select_fitted(const Selection& selection, Executor& executor,
                                const std::string& required) {
  const BackendInfo& info = executor.info();
  FittingTarget target{.supports = [&](const Case& c) { return ask_support(executor, c); },
                       .choices = info.choices};
  if (!required.empty()) target.required.emplace(required);
  return select_cases(selection, [&](const std::string& op, Tier tier) {
    if (info.features.contains(op)) return fit_matrix(generate_matrix(op, tier), target);
    return selection.ops.empty() ? std::vector<Case>{} : generate_matrix(op, tier);
  });
}

}  // namespace seamcheck
