#include <fmt/core.h>

#include <set>

#include "cases/matrix.hpp"
#include "core/error.hpp"

namespace seamcheck {

std::vector<Case> select_cases(const Selection& selection, const MatrixSource& matrix) {
  if (selection.shards < 1 || selection.shard < 0 || selection.shard > selection.shards) {
    throw InvalidInput(fmt::format("there is no part {} of {}", selection.shard, selection.shards));
  }
  const Pattern where(selection.where);
  std::set<std::string> ops;
  for (const std::string& op : selection.ops) ops.insert(signature_of(op).name);

  std::vector<Case> selected;
  std::string last_key;
  int64_t problem_number = -1;
  const auto consider = [&](Case c) {
    if (selection.seed != 0) c.seed = selection.seed;
    if ((!ops.empty() && !ops.contains(c.problem.op)) || !where.matches(c)) return;
    // Cases that share a reference result go to the same part.
    if (selection.shards > 1) {
      std::string key = reference_key(c);
      if (key != last_key) ++problem_number;
      last_key = std::move(key);
      if (problem_number % selection.shards != selection.shard % selection.shards) return;
    }
    selected.push_back(std::move(c));
  };

  for (const std::string& descriptor : selection.descriptors) consider(parse_case(descriptor));
  if (!selection.descriptors.empty()) return selected;
  for (const Signature& op : signatures()) {
    if (!ops.empty() && !ops.contains(op.name)) continue;
    for (Case& c : matrix(op.name, selection.tier)) consider(std::move(c));
  }
  return selected;
}

}  // namespace seamcheck
