// Sees every whole tensor of a problem as rows of heads, whatever its leading axes run over.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "reference/placement.hpp"

namespace seamcheck::judge {

using reference::RowOrigin;

class Geometry {
 public:
  explicit Geometry(const Problem& problem);

  // For a tensor with token axes.
  const reference::Placement& placement(const TensorSpec& spec) const {
    return spec.axis == Axis::key && keys_ ? *keys_ : queries_;
  }

  int64_t whole_row(const TensorSpec& spec, int64_t packed_row) const {
    return spec.has_tokens() ? placement(spec).packed_rows()[packed_row] : packed_row;
  }

  // A block has the position of its last token. What does not apply is -1.
  RowOrigin origin(const TensorSpec& spec, int64_t whole_row) const;

 private:
  reference::Placement queries_;
  std::optional<reference::Placement> keys_;
  int64_t block_size_ = 1;
  std::vector<int64_t> first_blocks_;
};

struct RowShape {
  int64_t rows = 0;
  int64_t heads = 1;
  int64_t width = 1;  // Of a head.
  bool has_heads = false;

  int64_t row_size() const { return heads * width; }
};

// A weight's rows are the entries of its first axis.
RowShape row_shape_of(const Problem& problem, const TensorSpec& spec);

}  // namespace seamcheck::judge
