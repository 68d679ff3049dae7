#include "core/ops/ops.hpp"

namespace seamcheck::ops {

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
  return {.name = "conv1d",
          .parameters = {size("c", 16), size("w", 4), word("activation", {"none", "silu"})},
          .inputs = {x, weight, bias, gradient(y)},
          .outputs = {y, gradient(x), gradient(weight), gradient(bias)},
          .is_causal = always_causal};
}

}  // namespace seamcheck::ops
