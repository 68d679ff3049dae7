#include "optimized/cuda/attention/backward.cuh"
#include "optimized/cuda/attention/hopper/scores.cuh"
#include "optimized/cuda/attention/hopper/sums.cuh"
#include "optimized/cuda/common/launch.cuh"

namespace seamcheck::optimized::cuda::hopper {
namespace {

// A block for each tile and head, and a thread for each row.
__global__ void arrange_statistics(const Statistics* statistics, const Table<Piece> queries,
                                   int32_t heads, float* arranged) {
  const int32_t rows = blockDim.x;
  const int32_t tile = blockIdx.x / heads;
  const int32_t head = blockIdx.x % heads;
  const TablePlace place = find_tile(queries, rows, tile);
  const Piece piece = queries.device[place.entry];
  const int32_t i = threadIdx.x;
  const QueryRow query{piece.rows - place.row - rows + i, head};
  Statistics own{kInfinity, 0};
  if (query.present()) own = statistics[statistics_index(piece.offset, query, heads)];
  float* to = arranged + (int64_t{head} * tile_count(queries, rows) + tile) * 2 * rows;
  const int32_t at = i / 16 * 16 + i % 8 / 2 * 4 + i / 8 % 2 * 2 + i % 2;
  to[at] = own.lse_log2 == -kInfinity ? kInfinity : own.lse_log2;
  to[rows + at] = own.delta;
}

// A warpgroup for each block of sums.
template <class T>
__global__ void __launch_bounds__(kGroupThreads)
    store_blocks(const Sums sums, const View gradient, const Table<Piece> pieces, Blend blend) {
  uint32_t index = blockIdx.x;
  const auto next_digit = [&](uint32_t base) {
    const auto digit = static_cast<int32_t>(index % base);
    index /= base;
    return digit;
  };
  const int column = next_digit(sums.dim / kPanelColumns) * kPanelColumns;
  const int32_t head = next_digit(gradient.heads);
  const int first_row = next_digit(sums.tile_rows / kGroupRows) * kGroupRows;
  const int32_t tile = index;

  const float4* from = sums.at(head, tile, first_row, column) + lane_index();
  float block[Sums::kThreadQuads * 4];
#pragma unroll
  for (int quad = 0; quad < Sums::kThreadQuads; ++quad) {
    const float4 value = from[quad * kWarpSize];
    memcpy(block + quad * 4, &value, sizeof value);
  }
  const TablePlace place = find_tile(pieces, sums.tile_rows, tile);
  const Piece piece = pieces.device[place.entry];
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const QueryRow row{piece.rows - place.row - sums.tile_rows + first_row + row_in_group(slot),
                       head};
    store_sums<T>(gradient, row.offset(gradient, piece) + column, row.present(), block, slot,
                  blend);
  }
}

int64_t count_floats(const Sums& sums, int32_t heads) {
  return int64_t{heads} * sums.tiles * sums.tile_rows * sums.dim;
}

}  // namespace

Sums take_sums(const View& gradient, const Table<Piece>& pieces, int tile_rows, Context& context) {
  Sums sums{nullptr, tile_count(pieces, tile_rows), tile_rows, gradient.dim};
  const int64_t floats = count_floats(sums, gradient.heads);
  sums.quads = context.take<float4>(floats / 4);
  fill_bytes(sums.quads, 0, floats * sizeof(float), context);
  return sums;
}

const float* take_tile_statistics(const AttentionBackward& arguments, int tile_rows,
                                  Context& context) {
  const int64_t blocks = int64_t{tile_count(arguments.queries, tile_rows)} * arguments.q.heads;
  float* arranged = context.take<float>(blocks * 2 * tile_rows);
  const Context::Scope scope(context);
  launch(arrange_statistics, {blocks, tile_rows}, context, compute_statistics(arguments, context),
         arguments.queries, arguments.q.heads, arranged);
  return arranged;
}

void store_gradient(const Sums& sums, const View& gradient, const Table<Piece>& pieces, Blend blend,
                    Context& context) {
  const Grid grid{count_floats(sums, gradient.heads) / 4 / Sums::kBlockQuads, kGroupThreads};
  // Either instance also stores fp32.
  launch(gradient.dtype == DType::fp16 ? store_blocks<fp16> : store_blocks<bf16>, grid, context,
         sums, gradient, pieces, blend);
}

}  // namespace seamcheck::optimized::cuda::hopper
