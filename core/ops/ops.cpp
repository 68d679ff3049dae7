#include "core/ops/ops.hpp"

#include <fmt/core.h>

#include "core/error.hpp"

namespace seamcheck {

const std::vector<Signature>& signatures() {
  static const std::vector<Signature> all = {
      ops::partition(),     ops::roll(), ops::attention(), ops::qsa_compress(), ops::qsa_select(),
      ops::qsa_attention(), ops::qsa(),  ops::gdn(),       ops::conv1d()};
  return all;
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
