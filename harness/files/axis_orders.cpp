#include "harness/files/axis_orders.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

namespace seamcheck::files {
namespace {

// [B, H, S, D] as in PyTorch's attention, or [B, C, S] as in its convolution.
void heads_first(Axes& axes, const Problem& problem, const TensorSpec& spec) {
  const Format format = problem.layout.format;
  const std::size_t dims = problem.dims_of(spec).size();
  if (!spec.has_tokens() || axes.size() < dims + (format == Format::thd ? 1 : 2)) return;
  const Signature& op = problem.signature();
  const bool op_has_heads = std::ranges::any_of(op.parameters, &ParameterSpec::counts_heads);
  if (spec.dims.empty() || (op_has_heads && !spec.has_heads)) return;
  const std::size_t heads = axes.size() - dims;
  std::swap(axes[heads - 1], axes[heads]);
  if (format == Format::sbhd) std::swap(axes[0], axes[1]);
}

void other_format(Axes& axes, const Problem& /*problem*/, const TensorSpec& spec) {
  if (spec.has_tokens() && axes.size() >= 2) std::swap(axes[0], axes[1]);
}

void column_major(Axes& axes, const Problem& /*problem*/, const TensorSpec& /*spec*/) {
  std::ranges::reverse(axes);
}

Axes axes_of(const AxisOrder& order, const Shape& stored, const Problem& problem,
             const TensorSpec& spec) {
  Axes axes(stored.size());
  std::iota(axes.begin(), axes.end(), 0);
  order.rearrange(axes, problem, spec);
  return axes;
}

}  // namespace

Shape AxisOrder::restored(const Shape& stored, const Problem& problem,
                          const TensorSpec& spec) const {
  Shape shape;
  for (const std::size_t axis : axes_of(*this, stored, problem, spec))
    shape.push_back(stored[axis]);
  return shape;
}

Tensor AxisOrder::restored(const Tensor& stored, const Problem& problem,
                           const TensorSpec& spec) const {
  Tensor result(stored.dtype(), restored(stored.shape(), problem, spec));
  const Shape& shape = result.shape();
  const Shape strides = restored(dense_strides(stored.shape()), problem, spec);
  const int64_t bytes = size_of(stored.dtype());
  for (int64_t to = 0; to < result.size(); ++to) {
    int64_t from = 0;
    int64_t rest = to;
    for (std::size_t axis = shape.size(); axis-- > 0; rest /= shape[axis]) {
      from += rest % shape[axis] * strides[axis];
    }
    std::copy_n(stored.data() + from * bytes, bytes, result.data() + to * bytes);
  }
  return result;
}

std::vector<AxisOrder> other_axis_orders(const Problem& problem) {
  std::vector<AxisOrder> orders;
  if (!problem.signature().moves_rows) {
    const char* kind = problem.signature().parameter("c") != nullptr ? "channels" : "heads";
    orders.push_back({"heads_first",
                      fmt::format("{0}-first; transpose them so that tokens come before {0}", kind),
                      heads_first});
  }
  if (const Format format = problem.layout.format; format != Format::thd) {
    orders.push_back({"other_format",
                      fmt::format("{}, not {}; correct the attribute format",
                                  format == Format::bshd ? "sbhd" : "bshd", to_string(format)),
                      other_format});
  }
  orders.push_back({"column_major",
                    "column-major, as MATLAB, Julia and Fortran write them; reverse their axes "
                    "before saving, as in permute(q, ndims(q):-1:1)",
                    column_major});
  return orders;
}

}  // namespace seamcheck::files
