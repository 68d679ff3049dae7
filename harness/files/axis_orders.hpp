// Other orders in which people save a tensor's axes. Seamcheck never guesses one, but names it when
// it would make sense of a file.
#pragma once

#include <string>
#include <vector>

#include "core/problem.hpp"

namespace seamcheck::files {

// Our axis i is the stored axis axes[i].
using Axes = std::vector<std::size_t>;

struct AxisOrder {
  std::string id;
  std::string description;  // Follows "if the tensors are", and ends with the cure.
  void (*rearrange)(Axes& axes, const Problem& problem, const TensorSpec& spec);

  Shape restored(const Shape& stored, const Problem& problem, const TensorSpec& spec) const;
  Tensor restored(const Tensor& stored, const Problem& problem, const TensorSpec& spec) const;
};

// Of the problem it reads the op and the format.
std::vector<AxisOrder> other_axis_orders(const Problem& problem);

}  // namespace seamcheck::files
