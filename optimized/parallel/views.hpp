// Views of a caller's tensors, and parts of views.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/backend.hpp"
#include "optimized/view.hpp"

namespace seamcheck::optimized::parallel {

// [B, S, ...], [S, B, ...] or [T, ...], with up to two further axes; fewer count as one head.
View token_view(const TensorRef& tensor, Format format);

// The tensor's axes, at most four, as the view's last.
View trailing_view(const TensorRef& tensor);

// One head of H channels, as H heads of a scalar each.
View as_scalars(View view);

// The strides of `view` if it had no gaps.
View densely(View view);

View batch_row(View view, int32_t batch);
// These leave an absent view absent.
View token_slice(View view, int32_t first, int32_t count);
View head_share(View view, int share, int shares);

// Of a view without gaps.
std::size_t bytes_of(const View& view);

}  // namespace seamcheck::optimized::parallel
