#include "harness/judge/left_out.hpp"

#include <algorithm>
#include <iterator>

#include "cases/matrix.hpp"
#include "cases/reach.hpp"
#include "core/features.hpp"

namespace seamcheck {
namespace {

void add_needs(Features& needs, const Problem& problem, const std::vector<std::string>& absent) {
  Features idle;
  for (const cases::Reach& reach : cases::reaches_of(problem)) {
    const std::string feature = problem.op + "." + reach.option;
    if (!needs.contains(feature) && !reach.is_exceeded) idle.insert(feature);
    needs.insert(feature);
  }
  while (const auto feature = missing_feature(problem, needs)) needs.insert(*feature);
  for (const std::string& feature : idle) needs.erase(feature);
  needs.insert("cp=" + std::to_string(problem.sharding.cp));
  for (const TensorSpec* spec : problem.outputs()) {
    if (std::ranges::count(absent, spec->name) == 0) needs.insert("output " + spec->name);
  }
}

}  // namespace

std::map<std::string, std::vector<std::string>> left_out_of(const std::vector<Case>& cases,
                                                            const std::vector<Verdict>& verdicts) {
  std::map<std::string, Features> tried;
  for (std::size_t i = 0; i < verdicts.size(); ++i) {
    Features& own = tried[cases[i].problem.op];
    if (verdicts[i].has_evidence) add_needs(own, cases[i].problem, verdicts[i].absent);
  }
  std::map<std::string, std::vector<std::string>> left_out;
  for (const auto& [op, features] : tried) {
    if (features.empty()) {
      left_out[op] = {"everything"};
      continue;
    }
    Features all;
    for (const Case& c : generate_matrix(op, Tier::standard)) {
      if (!c.expect_refusal) add_needs(all, c.problem, {});
    }
    all.erase("cp");  // Its sizes say it.
    for (const std::string& feature : all) {
      if (features.contains(feature)) continue;
      left_out[op].push_back(feature.starts_with(op + ".") ? feature.substr(op.size() + 1)
                                                           : feature);
    }
  }
  return left_out;
}

}  // namespace seamcheck
