#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/qsa/hopper/sparse_sums.cuh"

namespace seamcheck::optimized::cuda::hopper::sparse {
namespace {

// A block for each block of keys and head, and a thread for each quad.
template <class T>
__global__ void __launch_bounds__(KeySums::kBlockQuads)
    store_key_blocks(const KeySums sums, const View gradient, const Table<Piece> keys,
                     float scale) {
  const int32_t head = blockIdx.x / sums.blocks;
  const int32_t block = blockIdx.x % sums.blocks;
  float4 quad{};
  for (int32_t copy = 0; copy < sums.copies; ++copy) {
    const float4 part = sums.at(head, copy, block)[threadIdx.x];
    quad = {quad.x + part.x, quad.y + part.y, quad.z + part.z, quad.w + part.w};
  }
  const TablePlace place = find_tile(keys, kSparseBlockKeys, block);
  const Piece piece = keys.device[place.entry];
  const int column = threadIdx.x / KeySums::kLineQuads * 8 + threadIdx.x % 4 * 2;
  const auto store = [&](int32_t row, float first, float second) {
    if (row >= piece.rows) return;
    if (gradient.dtype == DType::fp32) {
      *reinterpret_cast<float2*>(row_of<float>(gradient, piece, row, head) + column) = {first,
                                                                                        second};
    } else {
      *reinterpret_cast<uint32_t*>(row_of<T>(gradient, piece, row, head) + column) =
          pack<T>(first, second);
    }
  };
  const int32_t row = place.row + threadIdx.x / 4 % 2;
  store(row, quad.x * scale, quad.y * scale);
  store(row + 2, quad.z * scale, quad.w * scale);
}

}  // namespace

KeySums take_key_sums(const Table<Piece>& keys, int32_t heads, int32_t copies, Context& context) {
  const int32_t blocks = tile_count(keys, kSparseBlockKeys);
  const int64_t quads = int64_t{heads} * copies * blocks * KeySums::kBlockQuads;
  const KeySums sums{context.take<float4>(quads), blocks, copies};
  fill_bytes(sums.quads, 0, quads * sizeof(float4), context);
  return sums;
}

void store_key_gradient(const KeySums& sums, const View& gradient, const Table<Piece>& keys,
                        float scale, Context& context) {
  // Either instance also stores fp32.
  launch(gradient.dtype == DType::fp16 ? store_key_blocks<fp16> : store_key_blocks<bf16>,
         {int64_t{gradient.heads} * sums.blocks, KeySums::kBlockQuads}, context, sums, gradient,
         keys, scale);
}

}  // namespace seamcheck::optimized::cuda::hopper::sparse
