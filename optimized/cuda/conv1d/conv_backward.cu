// One pass over x and dy gives every gradient. With z the value before the activation and
// dz = dy act'(z), which stays in fp32:
//
//     dx[p] = sum_j weight[j] dz[p + W - 1 - j]      dweight[j] = sum_p dz[p] x[p - W + 1 + j]
//
// So a walk goes W - 1 rows past its segment. Each strip leaves its own sums for the weights, and a
// second kernel adds them in order.
#include "optimized/cuda/common/dispatch.cuh"
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/conv1d/conv1d.hpp"
#include "optimized/cuda/conv1d/window.cuh"

namespace seamcheck::optimized::cuda {
namespace conv {
namespace {

constexpr int kStripRows = 128;
constexpr int kSumThreads = 512;

// Scratch of shape [strip, line, channel]. For the sums, lines are the taps and then the bias.
struct StripLines {
  float* data;
  int32_t lines;
  int32_t channels;

  __device__ float* at(int64_t strip, int32_t line, int32_t channel) const {
    return data + (strip * lines + line) * channels + channel;
  }
};

StripLines take_lines(const Strips& strips, int32_t lines, int32_t channels, Context& context) {
  return {context.take<float>(int64_t{strips.count} * lines * channels), lines, channels};
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    differentiate_fast(const __grid_constant__ ConvBackward arguments, const Strips strips,
                       const StripLines strip_sums) {
  const ConvForward& forward = arguments.forward;
  const int32_t channel = strips.column() * kVector;
  if (channel >= forward.x.dim) return;
  const Filter<kWidth> filter(forward, channel);
  const RingBuffer<T> x_ring(0);
  const RingBuffer<T> dy_ring(1);
  float sums[kWidth + 1][kVector] = {};

  for_each_segment(forward.pieces, strips, [&](const Segment& segment) {
    const View none;
    const Column<T> x(forward.x_before, forward.x, arguments.x_after, segment, channel);
    const Column<T> dy(none, arguments.dy, arguments.dy_after, segment, channel);
    T* dx = row_of<T>(arguments.dx, segment.piece, segment.begin, 0) + channel;
    Window<kWidth> x_window;
    Window<kWidth> dz_window;
    const auto fetch = [&](int32_t row, auto inner) {
      x_ring.start_copy(row, inner ? x.own(row) : x.at(row, kWidth));
      if (inner || row >= segment.begin)
        dy_ring.start_copy(row, inner ? dy.own(row) : dy.at(row, kWidth));
    };
    constexpr int kReach = kWidth - 1;
    const RowRange rows{segment.first_needed(kWidth), segment.end + kReach};
    const RowRange inner_rows{segment.begin + kReach, segment.end};
    stream_rows<kWidth>(rows, inner_rows, fetch, [&](int32_t row, auto inner) {
      x_ring.read(x_window.slide(), row);
      auto& dz = dz_window.slide();
      dy_ring.read(dz, row);  // Junk before the segment, which slides out unused.
      if (!inner && row < segment.begin) return;
      if (forward.silu && (inner || segment.is_in_sequence(row))) {
#pragma unroll
        for (int c = 0; c < kVector; ++c) dz[c] *= silu_slope(filter.apply(x_window, c));
      }
      if (inner || row < segment.end) {
#pragma unroll
        for (int c = 0; c < kVector; ++c) {
#pragma unroll
          for (int tap = 0; tap < kWidth; ++tap) sums[tap][c] += dz[c] * x_window.rows[tap][c];
          sums[kWidth][c] += dz[c];
        }
      }
      if (!inner && row < inner_rows.begin) return;
      float values[kVector] = {};
#pragma unroll
      for (int c = 0; c < kVector; ++c) {
#pragma unroll
        for (int tap = 0; tap < kWidth; ++tap) {
          values[c] += filter.weight[tap][c] * dz_window.rows[kReach - tap][c];
        }
      }
      store_8(dx, values);
      dx += arguments.dx.token_stride;
    });
  });

#pragma unroll
  for (int line = 0; line <= kWidth; ++line) {
    auto* to = reinterpret_cast<float4*>(strip_sums.at(strips.strip(), line, channel));
    to[0] = {sums[line][0], sums[line][1], sums[line][2], sums[line][3]};
    to[1] = {sums[line][4], sums[line][5], sums[line][6], sums[line][7]};
  }
}

// The window of dz is a ring in scratch.
template <class T>
__global__ void __launch_bounds__(kThreads)
    differentiate_plain(const __grid_constant__ ConvBackward arguments, const Strips strips,
                        const StripLines strip_sums, const StripLines dz_rings) {
  const ConvForward& forward = arguments.forward;
  const int32_t channel = strips.column();
  if (channel >= forward.x.dim) return;
  const int32_t width = forward.width;
  const float* weight = forward.weight + int64_t{channel} * width;
  const auto sum = [&](int32_t line) { return strip_sums.at(strips.strip(), line, channel); };
  const auto dz_of = [&](int32_t row) { return dz_rings.at(strips.strip(), row % width, channel); };
  for (int32_t line = 0; line <= width; ++line) *sum(line) = 0;

  for_each_segment(forward.pieces, strips, [&](const Segment& segment) {
    const View none;
    const Column<T> x(forward.x_before, forward.x, arguments.x_after, segment, channel);
    const Column<T> dy(none, arguments.dy, arguments.dy_after, segment, channel);
    for (int32_t row = segment.begin; row < segment.end + width - 1; ++row) {
      float dz = dy.value(row, width);
      if (forward.silu) dz *= silu_slope(filter_row(forward, x, row, channel));
      *dz_of(row) = dz;
      const int32_t oldest = row - (width - 1);
      if (row < segment.end) {
#pragma unroll 1
        for (int32_t tap = 0; tap < width; ++tap) *sum(tap) += dz * x.value(oldest + tap, width);
        *sum(width) += dz;
      }
      if (oldest < segment.begin) continue;
      float dx = 0;
#pragma unroll 1
      for (int32_t tap = 0; tap < width; ++tap) dx += weight[tap] * *dz_of(row - tap);
      row_of<T>(arguments.dx, segment.piece, oldest, 0)[channel] = from_float<T>(dx);
    }
  });
}

// A block takes 32 channels of one line, and its warps share the strips.
__global__ void __launch_bounds__(kSumThreads)
    add_strip_sums(const StripLines strip_sums, int32_t strips, float* dweight, float* dbias) {
  constexpr int kWarps = kSumThreads / kWarpSize;
  auto* warp_sums = reinterpret_cast<float*>(shared_memory());
  const int32_t line = blockIdx.x % strip_sums.lines;
  const int32_t channel = blockIdx.x / strip_sums.lines * kWarpSize + lane_index();
  const bool is_real = channel < strip_sums.channels;
  float sum = 0;
  if (is_real) {
#pragma unroll 8
    for (int32_t strip = warp_index(); strip < strips; strip += kWarps) {
      sum += *strip_sums.at(strip, line, channel);
    }
  }
  warp_sums[threadIdx.x] = sum;
  __syncthreads();
  if (warp_index() != 0 || !is_real) return;
  for (int warp = 1; warp < kWarps; ++warp) sum += warp_sums[warp * kWarpSize + lane_index()];
  const int32_t width = strip_sums.lines - 1;
  if (line < width) {
    dweight[int64_t{channel} * width + line] = sum;
  } else if (dbias != nullptr) {
    dbias[channel] = sum;
  }
}

template <class T, int kWidth>
void differentiate(const ConvBackward& arguments, Context& context) {
  const Context::Scope scope(context);
  const int32_t width = arguments.forward.width;
  const int32_t channels = arguments.forward.x.dim;
  const Strips strips(arguments.forward, kStripRows, kWidth > 0 ? kVector : 1);
  const StripLines sums = take_lines(strips, width + 1, channels, context);
  // Taken on both paths, since a call that only sizes cannot tell how the data will be aligned.
  [[maybe_unused]] const StripLines dz_rings = take_lines(strips, width, channels, context);
  if constexpr (kWidth > 0) {
    launch(differentiate_fast<T, kWidth>, {strips.blocks(), kThreads, 2 * RingBuffer<T>::kBytes},
           context, arguments, strips, sums);
  } else {
    launch(differentiate_plain<T>, {strips.blocks(), kThreads}, context, arguments, strips, sums,
           dz_rings);
  }
  const int64_t blocks = int64_t{ceil_div(channels, kWarpSize)} * sums.lines;
  launch(add_strip_sums, {blocks, kSumThreads, kSumThreads * sizeof(float)}, context, sums,
         strips.count, arguments.dweight, arguments.dbias);
}

}  // namespace
}  // namespace conv

void conv_backward(const ConvBackward& given, Context& context) {
  const Context::Scope scope(context);
  ConvBackward arguments = given;
  arguments.forward = conv::with_cache_as_halo(given.forward, context);
  const ConvForward& forward = arguments.forward;
  const auto views = {forward.x,    forward.x_before,   arguments.x_after,
                      arguments.dy, arguments.dy_after, arguments.dx};
  dispatch_dtype(forward.x.dtype, [&](auto type) {
    conv::dispatch_width(forward.width, views, [&](auto width) {
      conv::differentiate<decltype(type), decltype(width)::value>(arguments, context);
    });
  });
  if (arguments.dxt.present()) conv::redo_last_gradients(arguments, context);
}

}  // namespace seamcheck::optimized::cuda
