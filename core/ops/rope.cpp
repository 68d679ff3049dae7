#include <fmt/core.h>

#include "core/error.hpp"
#include "core/ops/ops.hpp"

namespace seamcheck::ops {
namespace {

void validate_rotation(const Problem& problem) {
  const int64_t rotated = problem.integer("r");
  if (rotated % 2 != 0 || rotated > problem.integer("d")) {
    throw InvalidInput(fmt::format(
        "r={} channels are to turn, but that must be even and at most the {} of a head; inv_freq "
        "has one entry for each pair",
        rotated, problem.integer("d")));
  }
  if (problem.extras.contains("axis") && !problem.extras.contains("positions")) {
    throw InvalidInput("axis chooses among the columns of positions, which are missing");
  }
}

void validate_axes(const Problem& problem, const TensorMap& packed) {
  if (!problem.extras.contains("axis")) return;
  for (const double axis : packed.at("axis").values()) {
    if (axis >= 0 && axis < problem.real("axes")) continue;
    throw InvalidInput(fmt::format("axis holds {}, but positions has the columns 0 to {}", axis,
                                   problem.integer("axes") - 1));
  }
}

}  // namespace

Signature rope() {
  const TensorSpec x{.name = "x", .dims = {"h", "d"}, .linear = true};
  const TensorSpec y{.name = "y", .dims = {"h", "d"}};
  const TensorSpec inv_freq{
      .name = "inv_freq", .axis = Axis::shared, .dims = {"r/2"}, .storage = Storage::wide};
  const TensorSpec positions{.name = "positions",
                             .optional_dim = {.name = "axes", .when = "axis"},
                             .storage = Storage::index,
                             .optional = true};
  const TensorSpec axis{.name = "axis",
                        .axis = Axis::shared,
                        .dims = {"r/2"},
                        .storage = Storage::index,
                        .optional = true};
  ParameterSpec rotated = size("r", 0);
  rotated.derive = [](const Problem& problem) { return problem.value("d"); };
  ParameterSpec axes = size("axes", 0);
  axes.derive = [](const Problem& problem) {
    return Value{int64_t{problem.extras.contains("axis") ? 3 : 1}};
  };
  ParameterSpec channels = word("channels", {"first", "last"});
  channels.is_needed = [](const Problem& problem) {
    return problem.integer("r") < problem.integer("d");
  };
  return {.name = "rope",
          .parameters = {heads("h", 2), size("d", 64), rotated, axes, real("factor", 1),
                         word("pairs", {"half", "adjacent"}), channels},
          .inputs = {x, inv_freq, positions, axis, gradient(y)},
          .outputs = {y, gradient(x)},
          .validate = validate_rotation,
          .validate_values = validate_axes,
          .is_causal = always_causal};
}

}  // namespace seamcheck::ops
