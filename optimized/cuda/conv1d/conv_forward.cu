// y = act(bias + weight . window of x), summed in fp32 and rounded once.
#include "optimized/cuda/common/dispatch.cuh"
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/conv1d/conv1d.hpp"
#include "optimized/cuda/conv1d/window.cuh"

namespace seamcheck::optimized::cuda {
namespace conv {
namespace {

constexpr int kStripRows = 64;

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 4)
    convolve_fast(const __grid_constant__ ConvForward arguments, const Strips strips) {
  const int32_t channel = strips.column() * kVector;
  if (channel >= arguments.x.dim) return;
  const Filter<kWidth> filter(arguments, channel);
  const RingBuffer<T> ring(0);

  for_each_segment(arguments.pieces, strips, [&](const Segment& segment) {
    const View none;
    const Column<T> x(arguments.x_before, arguments.x, none, segment, channel);
    T* y = row_of<T>(arguments.y, segment.piece, segment.begin, 0) + channel;
    Window<kWidth> window;
    const auto fetch = [&](int32_t row, auto inner) {
      ring.start_copy(row, inner ? x.own(row) : x.at(row, kWidth));
    };
    const RowRange rows{segment.first_needed(kWidth), segment.end};
    stream_rows<kWidth>(rows, {segment.begin, segment.end}, fetch, [&](int32_t row, auto inner) {
      ring.read(window.slide(), row);
      if (!inner && row < segment.begin) return;
      float values[kVector];
#pragma unroll
      for (int c = 0; c < kVector; ++c) values[c] = filter.apply(window, c);
      if (arguments.silu) {
#pragma unroll
        for (float& value : values) value = silu(value);
      }
      store_8(y, values);
      y += arguments.y.token_stride;
    });
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    convolve_plain(const __grid_constant__ ConvForward arguments, const Strips strips) {
  const int32_t channel = strips.column();
  if (channel >= arguments.x.dim) return;
  for_each_segment(arguments.pieces, strips, [&](const Segment& segment) {
    const View none;
    const Column<T> x(arguments.x_before, arguments.x, none, segment, channel);
    for (int32_t row = segment.begin; row < segment.end; ++row) {
      const float value = filter_row(arguments, x, row, channel);
      row_of<T>(arguments.y, segment.piece, row, 0)[channel] =
          from_float<T>(arguments.silu ? silu(value) : value);
    }
  });
}

template <class T, int kWidth>
void convolve(const ConvForward& arguments, Context& context) {
  if constexpr (kWidth > 0) {
    const Strips strips(arguments, kStripRows, kVector);
    launch(convolve_fast<T, kWidth>, {strips.blocks(), kThreads, RingBuffer<T>::kBytes}, context,
           arguments, strips);
  } else {
    const Strips strips(arguments, kStripRows, 1);
    launch(convolve_plain<T>, {strips.blocks(), kThreads}, context, arguments, strips);
  }
}

}  // namespace
}  // namespace conv

void conv_forward(const ConvForward& given, Context& context) {
  const Context::Scope scope(context);
  const ConvForward arguments = conv::with_cache_as_halo(given, context);
  dispatch_dtype(arguments.x.dtype, [&](auto type) {
    conv::dispatch_width(
        arguments.width, {arguments.x, arguments.x_before, arguments.y}, [&](auto width) {
          conv::convolve<decltype(type), decltype(width)::value>(arguments, context);
        });
  });
}

}  // namespace seamcheck::optimized::cuda
