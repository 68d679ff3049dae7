#include "optimized/parallel/views.hpp"

#include <array>

namespace seamcheck::optimized::parallel {
namespace {

constexpr int kNoAxis = -1;

// `axes` names the tensor's axis for batch, token, head and dim.
View view_of(const TensorRef& tensor, const std::array<int, 4>& axes) {
  const auto extent = [&](int axis) {
    return axis < 0 ? 1 : static_cast<int32_t>(tensor.shape[axis]);
  };
  View view = densely({.data = tensor.data,
                       .dtype = tensor.dtype,
                       .batch = extent(axes[0]),
                       .tokens = extent(axes[1]),
                       .heads = extent(axes[2]),
                       .dim = extent(axes[3])});
  if (view.batch > 1) view.batch_stride = tensor.strides[axes[0]];
  if (view.tokens > 1) view.token_stride = tensor.strides[axes[1]];
  if (view.heads > 1) view.head_stride = tensor.strides[axes[2]];
  return view;
}

// In integers, since `data` is null while sizing.
void advance(View& view, int64_t elements) {
  view.data = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(view.data) +
                                      elements * size_of(view.dtype));
}

}  // namespace

View token_view(const TensorRef& tensor, Format format) {
  const int leading = format == Format::thd ? 1 : 2;
  const int head = std::ssize(tensor.shape) == leading + 2 ? leading : kNoAxis;
  const int last = static_cast<int>(tensor.shape.size()) - 1;
  const int dim = last >= leading ? last : kNoAxis;
  if (format == Format::thd) return view_of(tensor, {kNoAxis, 0, head, dim});
  const int batch = format == Format::bshd ? 0 : 1;
  return view_of(tensor, {batch, 1 - batch, head, dim});
}

View trailing_view(const TensorRef& tensor) {
  const auto axes = static_cast<int>(tensor.shape.size());
  return view_of(tensor, {axes - 4, axes - 3, axes - 2, axes - 1});
}

View as_scalars(View view) {
  if (!view.present()) return view;
  view.heads = view.dim;
  view.dim = 1;
  view.head_stride = 1;
  return view;
}

View densely(View view) {
  view.head_stride = view.dim;
  view.token_stride = view.heads * view.head_stride;
  view.batch_stride = view.tokens * view.token_stride;
  return view;
}

View batch_row(View view, int32_t batch) {
  advance(view, batch * view.batch_stride);
  view.batch = 1;
  return view;
}

View token_slice(View view, int32_t first, int32_t count) {
  if (!view.present()) return view;
  advance(view, first * view.token_stride);
  view.tokens = count;
  return view;
}

View head_share(View view, int share, int shares) {
  view.heads /= shares;
  advance(view, int64_t{share} * view.heads * view.head_stride);
  return view;
}

std::size_t bytes_of(const View& view) {
  return size_of(view.dtype) * view.batch * view.tokens * view.heads * view.dim;
}

}  // namespace seamcheck::optimized::parallel
