#include "core/ops/ops.hpp"

namespace seamcheck::ops {

Signature loss() {
  const TensorSpec x{.name = "x", .linear = true};
  const TensorSpec mask{.name = "mask", .storage = Storage::wide, .optional = true};
  const TensorSpec total{.name = "loss",
                         .axis = Axis::shared,
                         .dims = {"1"},
                         .storage = Storage::wide,
                         .role = Role::loss};
  const TensorSpec count{.name = "count",
                         .axis = Axis::shared,
                         .dims = {"1"},
                         .storage = Storage::index,
                         .comparison = Comparison::exact};
  return {.name = "loss",
          .parameters = {word("reduction", {"token_mean", "sum", "sequence_mean", "sequence_sum"}),
                         {.name = "shift", .fallback = int64_t{0}}},
          .inputs = {x, mask, gradient(total)},
          .outputs = {total, count, gradient(x)}};
}

}  // namespace seamcheck::ops
