// With few key heads, a block for each tile of keys leaves most of the card idle. Each group of
// query heads is then cut into parts, whose key gradients are summed afterwards in a fixed order.
#include "optimized/cuda/attention/backward.cuh"
#include "optimized/cuda/common/launch.cuh"

namespace seamcheck::optimized::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;

// Neither follows the card, so all cards sum in the same order.
constexpr int64_t kEnoughBlocks = 512;
constexpr int64_t kLeastRowsInPart = 512;

// A warp sums one head of one key.
template <class T>
__global__ void __launch_bounds__(kThreads)
    add_parts(const View parts, const View total, const Table<Piece> keys, bool add) {
  const int64_t index = int64_t{blockIdx.x} * kWarps + warp_index();
  if (index >= int64_t{held_rows(keys)} * total.heads) return;
  const TablePlace place = find_row(keys, index / total.heads);
  const Piece piece = keys.device[place.entry];
  const int32_t head = index % total.heads;
  const int32_t count = parts.heads / total.heads;
  const float* from = row_of<float>(parts, piece, place.row, head * count);
  T* to = row_of<T>(total, piece, place.row, head);
  for (int column = lane_index(); column < total.dim; column += kWarpSize) {
    float sum = 0;
    for (int32_t part = 0; part < count; ++part) sum += from[part * parts.head_stride + column];
    to[column] = from_float<T>(add ? sum + to_float(to[column]) : sum);
  }
}

View take_parts(View view, int32_t parts, Context& context) {
  view.dtype = DType::fp32;
  view.heads *= parts;
  view.head_stride = view.dim;
  view.token_stride = view.heads * view.head_stride;
  view.batch_stride = view.tokens * view.token_stride;
  view.data = context.take<float>(view.batch * view.batch_stride);
  return view;
}

}  // namespace

int32_t count_group_parts(const AttentionBackward& arguments, int64_t blocks) {
  const int32_t group_size = arguments.q.heads / arguments.k.heads;
  const int64_t mean_length = arguments.queries.rows / arguments.queries.count;
  int32_t parts = 1;
  for (int32_t more = 2; more <= group_size && blocks * parts < kEnoughBlocks; ++more) {
    if (mean_length * group_size / more < kLeastRowsInPart) break;
    if (group_size % more == 0) parts = more;
  }
  return parts;
}

AttentionBackward with_partial_gradients(AttentionBackward arguments, int32_t parts,
                                         Context& context) {
  arguments.dk = take_parts(arguments.dk, parts, context);
  arguments.dv = take_parts(arguments.dv, parts, context);
  arguments.add = false;
  return arguments;
}

void sum_partial_gradients(const AttentionBackward& partial, const AttentionBackward& whole,
                           Context& context) {
  const Grid grid{ceil_div(int64_t{whole.keys.rows} * whole.k.heads, kWarps), kThreads};
  for (const auto gradient : {&AttentionBackward::dk, &AttentionBackward::dv}) {
    const auto sum_as = [&](auto zero) {
      launch(add_parts<decltype(zero)>, grid, context, partial.*gradient, whole.*gradient,
             whole.keys, whole.add);
    };
    const DType dtype = (whole.*gradient).dtype;
    dtype == DType::fp32 ? sum_as(float{}) : dispatch_dtype(dtype, sum_as);
  }
}

}  // namespace seamcheck::optimized::cuda
