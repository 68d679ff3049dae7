// Two views share a byte if the distance between their ends is a sum of their strides, each taken
// no more often than its axis allows.
#include "optimized/api/aliasing.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <span>

namespace seamcheck::optimized {
namespace {

// In bytes.
struct ByteAxis {
  int64_t stride = 0;
  int64_t steps = 0;
};

std::array<ByteAxis, 4> axes_of(const View& view) {
  const auto size = static_cast<int64_t>(size_of(view.dtype));
  return {{{1, view.dim * size - 1},
           {view.head_stride * size, view.heads - 1},
           {view.token_stride * size, view.tokens - 1},
           {view.batch_stride * size, view.batch - 1}}};
}

// Joins each axis to a finer one where the two make an even grid. The finest comes first.
std::span<ByteAxis> joined(std::span<ByteAxis> axes) {
  for (ByteAxis& axis : axes) axis.stride = std::abs(axis.stride);
  std::ranges::sort(axes, {}, &ByteAxis::stride);
  std::size_t count = 0;
  for (const ByteAxis axis : axes) {
    if (axis.stride == 0 || axis.steps == 0) continue;
    const std::span<ByteAxis> kept = axes.first(count);
    const auto finer = std::ranges::find_if(kept, [&](const ByteAxis& other) {
      return axis.stride <= other.stride * (other.steps + 1) && axis.stride % other.stride == 0;
    });
    if (finer == kept.end()) {
      axes[count++] = axis;
    } else {
      finer->steps += axis.stride / finer->stride * axis.steps;
    }
  }
  return axes.first(count);
}

// Whether steps along the axes add up to `distance`. All of their steps add up to `span`.
bool reaches(std::span<const ByteAxis> axes, int64_t span, int64_t distance) {
  if (axes.empty()) return distance == 0;
  const auto [stride, most] = axes.back();
  const int64_t rest = span - stride * most;
  for (int64_t steps = std::min(most, distance / stride);
       steps >= 0 && distance - steps * stride <= rest; --steps) {
    if (reaches(axes.first(axes.size() - 1), rest, distance - steps * stride)) return true;
  }
  return false;
}

}  // namespace

Footprint::Footprint(const View& view) : view_(&view) {
  if (view.batch <= 0 || view.tokens <= 0 || view.heads <= 0 || view.dim <= 0) return;
  first_ = last_ = reinterpret_cast<std::intptr_t>(view.data);
  for (const auto [stride, steps] : axes_of(view)) (stride < 0 ? first_ : last_) += stride * steps;
}

bool Footprint::shares_within_bounds(const Footprint& other) const {
  std::array<ByteAxis, 8> axes;
  std::ranges::copy(axes_of(*view_), axes.begin());
  std::ranges::copy(axes_of(*other.view_), axes.begin() + 4);
  return reaches(joined(axes), (last_ - first_) + (other.last_ - other.first_),
                 last_ - other.first_);
}

}  // namespace seamcheck::optimized
