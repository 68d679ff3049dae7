#include "optimized/cuda/attention/hopper/scores.cuh"
#include "optimized/cuda/attention/hopper/sums.cuh"
#include "optimized/cuda/attention/key_ranges.cuh"
#include "optimized/cuda/common/launch.cuh"

namespace seamcheck::optimized::cuda::hopper {
namespace {

constexpr int kRowLanes = 4;
// Few enough that they cost little when there is nothing to store.
constexpr int64_t kMostBlocks = 4096;

// A block for each tile and head, and four lanes for each row.
template <class T>
__global__ void arrange_statistics(const __grid_constant__ AttentionBackward arguments,
                                   const Sums sums, const bool* ordered, Semaphores semaphores,
                                   float* arranged) {
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < semaphores.count;
       i += int64_t{gridDim.x} * blockDim.x) {
    semaphores.first[i] = {};
  }
  const int32_t rows = blockDim.x / kRowLanes;
  const int32_t tile = blockIdx.x / arguments.q.heads;
  const int32_t head = blockIdx.x % arguments.q.heads;
  const TablePlace place = find_tile(arguments.queries, rows, tile);
  const Piece piece = arguments.queries.device[place.entry];
  if (place.row >= piece.rows) return;
  const int32_t i = threadIdx.x / kRowLanes;
  const int32_t row = piece.rows - place.row - rows + i;
  const int lane = threadIdx.x % kRowLanes;
  float lse = -kInfinity;
  float delta = 0;
  if (row >= 0) {
    lse = *row_of<float>(arguments.lse, piece, row, head);
#pragma unroll 4
    for (int column = lane * 8; column < arguments.o.dim; column += kRowLanes * 8) {
      float o[8];
      float d_o[8];
      load_8(o, row_of<T>(arguments.o, piece, row, head) + column);
      load_8(d_o, row_of<T>(arguments.d_o, piece, row, head) + column);
#pragma unroll
      for (int k = 0; k < 8; ++k) delta += o[k] * d_o[k];
    }
    const RowRange seen = keys_seen(arguments.mask, arguments.key_range, piece, row,
                                    arguments.keys.device[place.entry]);
    if (seen.begin == seen.end && !arguments.add) {
      const View& dq = arguments.dq;
      for (int column = lane; column < dq.dim; column += kRowLanes) {
        if (dq.dtype == DType::fp32) {
          row_of<float>(dq, piece, row, head)[column] = 0;
        } else {
          row_of<uint16_t>(dq, piece, row, head)[column] = 0;
        }
      }
    }
  }
  if (!*ordered) {
    float4* quads = sums.at(sums.index(head, tile), 0, 0);
    for (int quad = threadIdx.x; quad < rows * sums.dim / 4; quad += blockDim.x) quads[quad] = {};
  }
  delta = sum_over_lanes<kRowLanes>(delta);
  if (lane != 0) return;
  float* to = arranged + (int64_t{head} * tile_count(arguments.queries, rows) + tile) * 2 * rows;
  const int32_t at = i / 16 * 16 + i % 8 / 2 * 4 + i / 8 % 2 * 2 + i % 2;
  to[at] = lse == -kInfinity ? kInfinity : lse * kLog2E;
  to[rows + at] = delta;
}

// A warpgroup stores 64 rows and columns.
template <class T>
__device__ __forceinline__ void store_block(uint32_t index, const Sums& sums, const View& gradient,
                                            const Table<Piece>& pieces, Blend blend) {
  const auto next_digit = [&](uint32_t base) {
    const auto digit = static_cast<int32_t>(index % base);
    index /= base;
    return digit;
  };
  const int column = next_digit(ceil_div(gradient.dim, kPanelColumns)) * kPanelColumns;
  const int32_t head = next_digit(gradient.heads);
  const int first_row = next_digit(sums.tile_rows / kGroupRows) * kGroupRows;
  const int32_t tile = index;
  const int columns = gradient.dim - column;

  const float4* from = sums.at(sums.index(head, tile), first_row, column) + group_thread();
  float block[kPanelColumns / 2] = {};
#pragma unroll
  for (int quad = 0; quad < kPanelColumns / 8; ++quad) {
    if (quad * 8 < columns) add_quad(block + quad * 4, from[quad * kGroupThreads]);
  }
  const TablePlace place = find_tile(pieces, sums.tile_rows, tile);
  const Piece piece = pieces.device[place.entry];
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const QueryRow row{piece.rows - place.row - sums.tile_rows + first_row + row_in_group(slot),
                       head};
    store_sums<T>(gradient, row.offset(gradient, piece) + column, row.present() ? columns : 0,
                  block, slot, blend);
  }
}

template <class T>
__global__ void __launch_bounds__(kGroupThreads)
    store_blocks(const Sums sums, const bool* ordered, const View gradient,
                 const Table<Piece> pieces, Blend blend, int64_t blocks) {
  if (*ordered) return;
#pragma unroll 1
  for (int64_t index = blockIdx.x; index < blocks; index += gridDim.x) {
    store_block<T>(index, sums, gradient, pieces, blend);
  }
}

}  // namespace

Sums take_sums(const Table<Piece>& pieces, int32_t heads, int tile_rows, int dim,
               Context& context) {
  Sums sums{nullptr, tile_count(pieces, tile_rows), tile_rows, dim};
  sums.quads = context.take<float4>(sums.count_quads(heads));
  return sums;
}

const float* take_tile_statistics(const AttentionBackward& arguments, const Sums& dq,
                                  const bool* ordered, Semaphores semaphores, Context& context) {
  const int tile_rows = dq.tile_rows;
  const int64_t blocks = int64_t{tile_count(arguments.queries, tile_rows)} * arguments.q.heads;
  float* arranged = context.take<float>(blocks * 2 * tile_rows);
  dispatch_dtype(arguments.o.dtype, [&](auto zero) {
    launch(arrange_statistics<decltype(zero)>, {blocks, tile_rows * kRowLanes}, context, arguments,
           dq, ordered, semaphores, arranged);
  });
  return arranged;
}

void store_gradient(const Sums& sums, const bool* ordered, const View& gradient,
                    const Table<Piece>& pieces, Blend blend, Context& context) {
  const int64_t blocks = int64_t{sums.tiles} * (sums.tile_rows / kGroupRows) * gradient.heads *
                         ceil_div(gradient.dim, kPanelColumns);
  // Either instance also stores fp32.
  launch(gradient.dtype == DType::fp16 ? store_blocks<fp16> : store_blocks<bf16>,
         {std::min(blocks, kMostBlocks), kGroupThreads}, context, sums, ordered, gradient, pieces,
         blend, blocks);
}

}  // namespace seamcheck::optimized::cuda::hopper
