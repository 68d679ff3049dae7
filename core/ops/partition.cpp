#include "core/ops/ops.hpp"

namespace seamcheck::ops {

Signature partition() {
  const TensorSpec x{.name = "x", .dims = {"c"}, .comparison = Comparison::exact, .whole = true};
  const TensorSpec y{.name = "y", .dims = {"c"}, .comparison = Comparison::exact};
  return {.name = "partition",
          .parameters = {size("c", 1)},
          .inputs = {x, gradient(y)},
          .outputs = {y, gradient(x)},
          .moves_rows = true};
}

}  // namespace seamcheck::ops
