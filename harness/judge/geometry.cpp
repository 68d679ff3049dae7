#include "harness/judge/geometry.hpp"

#include <algorithm>

namespace seamcheck::judge {

Geometry::Geometry(const Problem& problem)
    : queries_(problem.layout, problem.sharding, problem.signature().moves_rows) {
  if (problem.key_layout) keys_.emplace(*problem.key_layout, problem.sharding);
  if (problem.signature().parameter("block_size") == nullptr) return;
  block_size_ = problem.integer("block_size");
  std::vector<int64_t> blocks = problem.layout.lengths;
  for (int64_t& count : blocks) count /= block_size_;
  first_blocks_ = offsets_of(blocks);
}

RowOrigin Geometry::origin(const TensorSpec& spec, int64_t whole_row) const {
  if (spec.has_tokens()) return placement(spec).origins()[whole_row];
  RowOrigin origin{.sequence = spec.axis == Axis::sequence ? whole_row : -1,
                   .position = -1,
                   .real = true,
                   .packed = whole_row,
                   .rank = spec.axis == Axis::rank ? static_cast<int>(whole_row) : -1,
                   .local_row = spec.axis == Axis::rank ? 0 : whole_row};
  if (spec.axis == Axis::block) {
    const auto next = std::upper_bound(first_blocks_.begin(), first_blocks_.end(), whole_row);
    origin.sequence = next - first_blocks_.begin() - 1;
    origin.position = (whole_row - next[-1] + 1) * block_size_ - 1;
  }
  return origin;
}

RowShape row_shape_of(const Problem& problem, const TensorSpec& spec) {
  Shape row = problem.row_shape(spec);
  if (spec.axis == Axis::shared) return {.rows = row[0], .width = element_count(row) / row[0]};
  const int64_t heads = spec.has_heads ? row[0] : 1;
  return {.rows = element_count(problem.whole_shape(spec)) / element_count(row),
          .heads = heads,
          .width = element_count(row) / heads,
          .has_heads = spec.has_heads};
}

}  // namespace seamcheck::judge
