// A token has one number here, so launches cost more than the work. Types are therefore told apart
// at run time, and all sums are in fp64, in an order that follows from the lengths alone.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/common/scan.cuh"
#include "optimized/cuda/common/tables.cuh"
#include "optimized/cuda/loss/loss.hpp"

namespace seamcheck::optimized::cuda {
namespace {

constexpr int kThreads = 512;
constexpr std::size_t kSumBytes = kThreads / kWarpSize * sizeof(double);

__device__ __forceinline__ double value_at(const View& view, const Piece& piece, int32_t row,
                                           double absent) {
  if (!view.present()) return absent;
  const auto as = [&](auto zero) { return *row_of<decltype(zero)>(view, piece, row, 0); };
  switch (view.dtype) {
    case DType::bf16:
      return to_float(as(bf16{}));
    case DType::fp16:
      return to_float(as(fp16{}));
    case DType::fp32:
      return as(float{});
    case DType::fp64:
      return as(double{});
    case DType::int32:
      return as(int32_t{});
    case DType::int64:
      return static_cast<double>(as(int64_t{}));
    default:
      return as(uint8_t{});
  }
}

__global__ void __launch_bounds__(kThreads) sum_pieces(const __grid_constant__ LossSums arguments) {
  const Piece piece = arguments.pieces.device[blockIdx.x];
  double sum = 0;
  double count = 0;
  for (int32_t row = threadIdx.x; row < piece.rows; row += kThreads) {
    const double x = value_at(arguments.x, piece, row, 0);
    if (value_at(arguments.mask, piece, row, 1) == 0) continue;
    sum += x;
    count += 1;
  }
  sum = total_over_block<kThreads>(sum);
  count = total_over_block<kThreads>(count);
  if (threadIdx.x != 0) return;
  arguments.sums[int64_t{blockIdx.x} * 2] = sum;
  arguments.sums[int64_t{blockIdx.x} * 2 + 1] = count;
}

// One block gives the loss and the count, or else each sequence's weight.
__global__ void __launch_bounds__(kThreads)
    weigh_sequences(const __grid_constant__ LossForward arguments, double* weights) {
  const LossParts& parts = arguments.parts;
  const auto total_of = [&](auto term) {
    double sum = 0;
    for (int32_t i = threadIdx.x; i < parts.sequences; i += kThreads) sum += term(i);
    return total_over_block<kThreads>(sum);
  };
  const double tokens = total_of([&](int32_t i) { return parts.count(i); });
  const double counted = total_of([&](int32_t i) { return parts.count(i) > 0 ? 1 : 0; });
  const double loss = total_of([&](int32_t i) {
    const double weight = parts.weight(i, tokens, counted);
    if (weights != nullptr) weights[i] = weight;
    return parts.sum(i) * weight;
  });
  if (threadIdx.x != 0 || weights != nullptr) return;
  *arguments.loss = static_cast<float>(loss);
  *arguments.count = static_cast<int32_t>(tokens);
}

__global__ void __launch_bounds__(kThreads)
    spread_gradient(const __grid_constant__ LossBackward arguments, const double* weights) {
  const int64_t flat_row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (flat_row >= held_rows(arguments.pieces)) return;
  const TablePlace place = find_row(arguments.pieces, flat_row);
  const Piece piece = arguments.pieces.device[place.entry];
  const bool counts = value_at(arguments.mask, piece, place.row, 1) != 0;
  const float dx = counts ? static_cast<float>(*arguments.dloss * weights[place.entry]) : 0;
  const auto store_as = [&](auto zero) {
    using T = decltype(zero);
    *row_of<T>(arguments.dx, piece, place.row, 0) = from_float<T>(dx);
  };
  if (arguments.dx.dtype == DType::bf16) return store_as(bf16{});
  if (arguments.dx.dtype == DType::fp16) return store_as(fp16{});
  store_as(float{});
}

}  // namespace

void loss_sums(const LossSums& arguments, Context& context) {
  launch(sum_pieces, {arguments.pieces.count, kThreads, kSumBytes}, context, arguments);
}

void loss_forward(const LossForward& arguments, Context& context) {
  launch(weigh_sequences, {1, kThreads, kSumBytes}, context, arguments,
         static_cast<double*>(nullptr));
}

void loss_backward(const LossBackward& arguments, Context& context) {
  if (arguments.pieces.rows == 0) return;
  const Context::Scope scope(context);
  double* weights = context.take<double>(arguments.parts.sequences);
  launch(weigh_sequences, {1, kThreads, kSumBytes}, context, LossForward{arguments.parts}, weights);
  launch(spread_gradient, {ceil_div(int64_t{arguments.pieces.rows}, kThreads), kThreads}, context,
         arguments, weights);
}

}  // namespace seamcheck::optimized::cuda
