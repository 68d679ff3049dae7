#include <fmt/core.h>

#include <cmath>

#include "core/error.hpp"
#include "core/ops/ops.hpp"

namespace seamcheck::ops {
namespace {

// A float fill is rounded as a cast would round it; an integer type must hold its fill exactly.
void validate_fill(const Problem& problem) {
  const Value fill = problem.value("fill");
  if (is_float(problem.dtype)) return;
  if (problem.dtype == DType::int64 && std::holds_alternative<int64_t>(fill)) return;
  if (round_to(problem.dtype, problem.real("fill")) == problem.real("fill")) return;
  throw InvalidInput(
      fmt::format("{} cannot hold fill={}", to_string(problem.dtype), to_string(fill)));
}

}  // namespace

Signature roll() {
  const TensorSpec x{.name = "x", .dims = {"c"}, .comparison = Comparison::exact};
  const TensorSpec y{.name = "y", .dims = {"c"}, .comparison = Comparison::exact};
  const TensorSpec sum{.name = "sum",
                       .axis = Axis::rank,
                       .storage = Storage::total,
                       .comparison = Comparison::rank_sum,
                       .sum_of = "y",
                       .optional = true};
  return {.name = "roll",
          .parameters = {size("c", 1),
                         {.name = "shift", .fallback = int64_t{-1}},
                         {.name = "fill", .kind = Kind::number, .fallback = int64_t{0}},
                         word("padding", {"fill", "shift"})},
          .inputs = {x, gradient(y)},
          .outputs = {y, sum, gradient(x)},
          .moves_rows = true,
          .validate = validate_fill};
}

}  // namespace seamcheck::ops
