// The first block writes the tables. The others look for padding among a few rows each.
#undef NDEBUG  // An assertion is the one way to refuse offsets without waiting for the card.
#include <cassert>

#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/common/scan.cuh"
#include "optimized/cuda/common/tables.cuh"
#include "optimized/cuda/rows/rows.hpp"

namespace seamcheck::optimized::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kRowsPerWarp = 4;

__device__ __forceinline__ void write_tables(const ReadOffsets& pack) {
  assert(threadIdx.x > 0 || (pack.starts_at_zero() && "seamcheck: offsets must start at 0"));
  int32_t done = 0;
  for (int32_t first = 0; first <= pack.sequences; first += kThreads) {
    const int32_t i = first + threadIdx.x;
    const ReadOffsets::Sequence own =
        i <= pack.sequences ? pack.sequence(i) : ReadOffsets::Sequence{};
    assert(own.length >= 0 && own.length <= own.rows &&
           "seamcheck: offsets fall, or a sequence does not fit in its rows");
    assert(own.length <= pack.longest && "seamcheck: a sequence is longer than max_seqlen allows");
    const BlockSum sum =
        sum_over_block<kThreads>(pack.piece_rows(own), reinterpret_cast<int32_t*>(shared_memory()));
    if (i <= pack.sequences) pack.write_entries(i, own, done + sum.before);
    done += sum.total;
    __syncthreads();
  }
  assert(threadIdx.x > 0 || (done <= pack.most_rows && "seamcheck: k_blocks has too few rows"));
}

// Rows are counted over all batch rows.
__device__ __forceinline__ bool is_padding(const ReadOffsets& pack, int32_t row) {
  if (pack.batched) return row % pack.tokens >= pack.sequence(row / pack.tokens).length;
  if (pack.offsets.cu_seqlens_padded == nullptr) return row >= pack.starts()[pack.sequences];
  const ReadOffsets::Sequence own = pack.sequence(
      last_index_where(pack.sequences + 1, [&](int32_t i) { return pack.starts()[i] <= row; }));
  return row - own.first_row >= own.length;
}

// A whole warp calls.
template <class Unit>
__device__ __forceinline__ void fill_row(const View& view, char* row, int size, Unit fill) {
  const int32_t units = view.dim * size / sizeof(Unit);
  for (int32_t i = lane_index(); i < view.heads * units; i += kWarpSize) {
    reinterpret_cast<Unit*>(row + i / units * view.head_stride * size)[i % units] = fill;
  }
}

__device__ __forceinline__ void fill_padding(const ReadOffsets& pack, int32_t row) {
  for (int i = 0; i < pack.padded_count; ++i) {
    const View& view = pack.padded[i].view;
    const auto size = static_cast<int>(size_of(view.dtype));
    char* to =
        static_cast<char*>(view.data) + view.offset(row / pack.tokens, row % pack.tokens, 0) * size;
    const auto word = static_cast<uint32_t>(pack.padded[i].fill_bits) * (size == 2 ? 0x10001U : 1U);
    if ((reinterpret_cast<uintptr_t>(to) | view.head_stride * size | view.dim * size) % 16 == 0) {
      fill_row(view, to, size, uint4{word, word, word, word});
    } else if (size == 4) {
      fill_row(view, to, size, word);
    } else {
      fill_row(view, to, size, static_cast<uint16_t>(word));
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    read_pack(const __grid_constant__ ReadOffsets pack, int32_t rows) {
  if (blockIdx.x == 0) return write_tables(pack);
  const int32_t first = ((blockIdx.x - 1) * kWarps + warp_index()) * kRowsPerWarp;
  const int32_t own = first + lane_index();
  uint32_t left =
      __ballot_sync(kAllLanes, lane_index() < kRowsPerWarp && own < rows && is_padding(pack, own));
  for (; left != 0; left &= left - 1) fill_padding(pack, first + __ffs(left) - 1);
}

}  // namespace

void read_offsets(const ReadOffsets& arguments, Context& context) {
  const bool fills =
      arguments.padded_count > 0 && (!arguments.batched || arguments.offsets.seqlens != nullptr);
  const int32_t rows = fills ? arguments.tokens * (arguments.batched ? arguments.sequences : 1) : 0;
  launch(read_pack, {1 + ceil_div(rows, kWarps * kRowsPerWarp), kThreads, kWarps * sizeof(int32_t)},
         context, arguments, rows);
}

}  // namespace seamcheck::optimized::cuda
