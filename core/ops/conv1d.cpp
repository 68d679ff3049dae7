#include "core/error.hpp"
#include "core/ops/ops.hpp"

namespace seamcheck::ops {
namespace {

void validate_cache(const Problem& problem) {
  const auto has = [&](const char* name) { return problem.extras.contains(name); };
  if (problem.integer("w") == 1 && (has("x0") || has("xt") || has("dxt"))) {
    throw InvalidInput("a convolution of width 1 has no cache, so leave out x0, xt and dxt");
  }
}

}  // namespace

Signature conv1d() {
  const TensorSpec x{.name = "x", .dims = {"c"}, .linear = true};
  const TensorSpec y{.name = "y", .dims = {"c"}};
  const TensorSpec weight{
      .name = "weight", .axis = Axis::shared, .dims = {"c", "w"}, .storage = Storage::wide};
  const TensorSpec bias{.name = "bias",
                        .axis = Axis::shared,
                        .dims = {"c"},
                        .storage = Storage::wide,
                        .optional = true};
  const TensorSpec x0{
      .name = "x0", .axis = Axis::sequence, .dims = {"c", "w-1"}, .optional = true, .linear = true};
  const TensorSpec xt{.name = "xt", .axis = Axis::sequence, .dims = x0.dims, .optional = true};
  TensorSpec dxt = gradient(xt);
  dxt.optional = true;
  return {.name = "conv1d",
          .parameters = {size("c", 16), size("w", 4), word("activation", {"none", "silu"})},
          .inputs = {x, weight, bias, x0, gradient(y), dxt},
          .outputs = {y, xt, gradient(x), gradient(weight), gradient(bias), gradient(x0)},
          .first_state = "x0",
          .last_state = "xt",
          .validate = validate_cache,
          .is_causal = always_causal};
}

}  // namespace seamcheck::ops
