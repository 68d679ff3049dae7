#include "reference/limits/precision.hpp"

#include <cmath>
#include <limits>

#include "reference/reference.hpp"

namespace seamcheck::reference {
namespace {

double narrow_roundoff(DType dtype) { return size_of(dtype) == 2 ? unit_roundoff(dtype) : 0; }

}  // namespace

Precision::Precision(DType dtype, const Promises& promises)
    : u(unit_roundoff(dtype)),
      w(unit_roundoff(DType::fp32)),
      narrow(size_of(dtype) == 2),
      underflow(std::numeric_limits<float>::min()),  // Subnormals may be flushed.
      score_u(narrow_roundoff(promises.score_dtype)),
      state_u(narrow_roundoff(promises.state_dtype)),
      sum_u(narrow_roundoff(promises.sum_dtype)) {
  if (dtype == DType::fp16) underflow = smallest_value(dtype) / 2;
  if (dtype == DType::fp64) {
    u = limits::kFp64Unit;
    w = limits::kFp64Accumulator;
    underflow = limits::kFp64Underflow;
  }
}

double Precision::unit(int64_t terms) const { return u + accumulated(terms); }

double Precision::accumulated(int64_t terms) const {
  const auto n = static_cast<double>(terms);
  return w * (limits::kSteps + limits::kWalk * std::sqrt(n) + limits::kDrift * n);
}

double Precision::running_sum(int64_t terms) const {
  return sum_u * limits::kMergeWalk *
         std::sqrt(1 + static_cast<double>(terms) / limits::kTermsInTile);
}

double limit_factor(const Problem& problem, const Promises& promises, const TensorSpec& output) {
  const bool narrow = is_float(promises.accumulate) && size_of(promises.accumulate) == 2;
  const bool rounded =
      output.comparison == Comparison::element || output.comparison == Comparison::row_rms;
  // The weights of a merge come from lse, which even such a ring keeps wide.
  if (!narrow || !rounded || output.name == "lse" || problem.sharding.ranks() == 1) return 1;
  return 1 + limits::kMergeWalk * std::sqrt(problem.sharding.ranks()) *
                 unit_roundoff(promises.accumulate) / Precision(problem.dtype).u;
}

}  // namespace seamcheck::reference
