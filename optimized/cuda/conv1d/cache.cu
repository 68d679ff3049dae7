// The convolution's cache. These kernels touch only the edges of sequences, with a thread for each
// element of a cache, so that those that walk the rows need not know of it.
#include "optimized/cuda/common/dispatch.cuh"
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/conv1d/conv1d.hpp"
#include "optimized/cuda/conv1d/window.cuh"

namespace seamcheck::optimized::cuda {
namespace conv {
namespace {

// Neighbouring threads take neighbouring channels.
struct CacheElement {
  int32_t channel, slot, piece;

  __device__ explicit CacheElement(const View& cache) {
    const int32_t blocks = ceil_div(cache.heads, kThreads);
    channel = blockIdx.x % blocks * kThreads + threadIdx.x;
    slot = blockIdx.x / blocks % cache.dim;
    piece = blockIdx.x / blocks / cache.dim;
  }
  static Grid grid(const View& cache, const Table<Piece>& pieces) {
    return {int64_t{pieces.count} * cache.dim * ceil_div(cache.heads, kThreads), kThreads};
  }

  template <class T>
  __device__ T& in(const View& cache, int32_t other_slot) const {
    return cache.at<T>(0, piece, channel)[other_slot];
  }
};

__global__ void __launch_bounds__(kThreads)
    write_halo(const __grid_constant__ ConvForward given, const View halo, Piece* pieces) {
  const CacheElement own(given.x0);
  if (own.channel >= given.x0.heads) return;
  Piece piece = given.pieces.device[own.piece];
  const int32_t reach = given.x0.dim;
  piece.first_position += reach;
  piece.length += reach;
  if (own.channel == 0 && own.slot == 0) pieces[own.piece] = piece;
  if (piece.rows == 0) return;
  const int32_t position = piece.first_position - reach + own.slot;
  halo.at<uint16_t>(own.piece, own.slot, 0)[own.channel] =
      position < reach ? own.in<uint16_t>(given.x0, position)
                       : given.x_before.at<uint16_t>(own.piece, own.slot, 0)[own.channel];
}

__global__ void __launch_bounds__(kThreads) copy_last_inputs(const __grid_constant__ ConvCache to) {
  const CacheElement own(to.xt);
  if (own.channel >= to.xt.heads) return;
  const Piece piece = to.pieces.device[own.piece];
  const int32_t position = piece.length - to.xt.dim + own.slot;
  uint16_t bits = 0;
  if (position >= 0) {
    bits = row_of<uint16_t>(to.x, piece, position - piece.first_position, 0)[own.channel];
  } else if (to.x0.present()) {
    bits = own.in<uint16_t>(to.x0, position + to.xt.dim);
  }
  own.in<uint16_t>(to.xt, own.slot) = bits;
}

// The whole gradient of the input in `row`, which is negative within `x0`.
template <class T>
__device__ __forceinline__ T input_gradient(const ConvBackward& arguments, const CacheElement& own,
                                            const Piece& piece, int32_t row) {
  const ConvForward& forward = arguments.forward;
  const int32_t width = forward.width;
  const Segment segment{piece, own.piece};
  const View none;
  const Column<T> x(forward.x_before, forward.x, arguments.x_after, segment, own.channel);
  const Column<T> dy(none, arguments.dy, arguments.dy_after, segment, own.channel);
  const int32_t slot = piece.first_position + row - (piece.length - (width - 1));
  float dx = slot >= 0 && arguments.dxt.present() ? to_float(own.in<T>(arguments.dxt, slot)) : 0;
#pragma unroll 1
  for (int32_t later = max(row, 0); later < row + width && segment.is_in_sequence(later); ++later) {
    float dz = dy.value(later, width);
    if (forward.silu) dz *= silu_slope(filter_row(forward, x, later, own.channel));
    dx += forward.weight[int64_t{own.channel} * width + (row + width - 1 - later)] * dz;
  }
  return from_float<T>(dx);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    differentiate_last_inputs(const __grid_constant__ ConvBackward arguments) {
  const CacheElement own(arguments.dxt);
  if (own.channel >= arguments.dxt.heads) return;
  const Piece piece = arguments.forward.pieces.device[own.piece];
  const int32_t row = piece.length - arguments.dxt.dim + own.slot - piece.first_position;
  if (row < 0 || row >= piece.rows) return;
  row_of<T>(arguments.dx, piece, row, 0)[own.channel] =
      input_gradient<T>(arguments, own, piece, row);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    differentiate_cache(const __grid_constant__ ConvBackward arguments, const View dx0) {
  const CacheElement own(dx0);
  if (own.channel >= dx0.heads) return;
  own.in<T>(dx0, own.slot) = input_gradient<T>(
      arguments, own, arguments.forward.pieces.device[own.piece], own.slot - dx0.dim);
}

}  // namespace

ConvForward with_cache_as_halo(const ConvForward& given, Context& context) {
  if (!given.x0.present()) return given;
  const int32_t count = given.pieces.count;
  const int32_t reach = given.x0.dim;
  const int32_t channels = given.x.dim;
  const int64_t elements = int64_t{reach} * channels;
  Piece* pieces = context.take<Piece>(count);
  ConvForward result = given;
  result.x0 = {};
  result.x_before = {context.take<uint16_t>(count * elements),
                     given.x.dtype,
                     count,
                     reach,
                     1,
                     channels,
                     elements,
                     channels};
  result.pieces.host = nullptr;
  result.pieces.device = pieces;
  launch(write_halo, CacheElement::grid(given.x0, given.pieces), context, given, result.x_before,
         pieces);
  return result;
}

void redo_last_gradients(const ConvBackward& arguments, Context& context) {
  dispatch_dtype(arguments.dx.dtype, [&](auto zero) {
    launch(differentiate_last_inputs<decltype(zero)>,
           CacheElement::grid(arguments.dxt, arguments.forward.pieces), context, arguments);
  });
}

}  // namespace conv

void conv_cache(const ConvCache& arguments, Context& context) {
  launch(conv::copy_last_inputs, conv::CacheElement::grid(arguments.xt, arguments.pieces), context,
         arguments);
}

void conv_cache_gradient(const ConvCacheGradient& arguments, Context& context) {
  const Context::Scope scope(context);
  ConvBackward backward{conv::with_cache_as_halo(arguments.forward, context), arguments.dy};
  backward.dxt = arguments.dxt;
  dispatch_dtype(arguments.dx0.dtype, [&](auto zero) {
    launch(conv::differentiate_cache<decltype(zero)>,
           conv::CacheElement::grid(arguments.dx0, arguments.forward.pieces), context, backward,
           arguments.dx0);
  });
}

}  // namespace seamcheck::optimized::cuda
