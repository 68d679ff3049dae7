// The Gates of every chunk and value head, which the other stages copy whole. A warp takes each.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/gdn/gates.cuh"
#include "optimized/cuda/gdn/hopper/tiles.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {
namespace {

// The g of as many heads share a sector of memory.
constexpr int kWarps = 8;

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    find_gates(const __grid_constant__ Job<T> job) {
  const int32_t blocks_per_chunk = ceil_div(job.value_heads, kWarps);
  const int32_t head = blockIdx.x % blocks_per_chunk * kWarps + warp_index();
  const Chunk chunk = job.chunk(blockIdx.x / blocks_per_chunk);
  if (chunk.rows() <= 0 || head >= job.value_heads) return;
  sum_gates(job, chunk, head, skipped_rows(chunk), place_of(2 * lane_index()),
            job.gates(chunk.number, head));
}

}  // namespace

template <class T>
void prepare_gates(const Job<T>& job, Context& context) {
  const int64_t blocks = int64_t{job.chunks} * ceil_div(job.value_heads, kWarps);
  launch(find_gates<T>, {blocks, kWarps * kWarpSize}, context, job);
}

template void prepare_gates(const Job<bf16>&, Context&);
template void prepare_gates(const Job<fp16>&, Context&);

}  // namespace seamcheck::optimized::cuda::gdn::fused
