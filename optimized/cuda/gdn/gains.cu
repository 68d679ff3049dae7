// States are fp32, and their gradients are often far below fp16's normal numbers. So in fp16 each
// scan works on values times a power of two, chosen for each chunk and head from the sizes of what
// has entered the state and not yet decayed. bf16 has fp32's range, and needs none of this.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/gdn/job.cuh"

namespace seamcheck::optimized::cuda::gdn {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;

__device__ __forceinline__ float max_over_block(float value) {
  auto* warp_peaks = reinterpret_cast<float*>(shared_memory());
  value = max_over_lanes(value);
  if (lane_index() == 0) warp_peaks[warp_index()] = value;
  __syncthreads();
  return max_over_lanes<kWarps>(warp_peaks[lane_index() % kWarps]);
}

// Leaves the largest magnitude of each chunk's input in the place of its gain.
__global__ void __launch_bounds__(kThreads)
    find_peaks(const __grid_constant__ Job<fp16> job, Direction direction) {
  constexpr int kLanesPerRow = 8;
  const int32_t head = blockIdx.x % job.value_heads;
  const Chunk chunk = job.chunk(blockIdx.x / job.value_heads);
  if (chunk.rows() <= 0) return;
  const View& source = job.source(direction);
  float peak = 0;
  for (int column = threadIdx.x % kLanesPerRow * 8; column < source.dim; column += kSlice) {
#pragma unroll
    for (int first = 0; first < kChunk; first += kThreads / kLanesPerRow) {
      const int row = min(first + static_cast<int>(threadIdx.x) / kLanesPerRow, chunk.rows() - 1);
      float values[8];
      load_8(values, chunk.at<fp16>(source, row, head) + column);
#pragma unroll
      for (const float value : values) peak = fmaxf(peak, fabsf(value));
    }
  }
  peak = max_over_block(peak) * (direction == kForward ? 1.0F : fabsf(job.scale));
  if (threadIdx.x == 0) job.gates(chunk.number, head).gains[direction] = peak;
}

__global__ void __launch_bounds__(kThreads)
    follow_peaks(const __grid_constant__ Job<fp16> job, Direction direction) {
  const int32_t head = blockIdx.x % job.value_heads;
  const int32_t index = blockIdx.x / job.value_heads;
  const View& start = job.start(direction);
  float size = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < start.dim; i += kThreads) {
    size = fmaxf(size, fabsf(start.at<float>(0, index, head)[i]));
  }
  size = max_over_block(size);
  if (warp_index() != 0) return;

  // The lanes fetch 32 chunks at a time, and then all of them follow the same recurrence.
  const Piece piece = job.pieces.device[index];
  const int32_t chunks = ceil_div(piece.rows, kChunk);
  for (int32_t first = 0; first < chunks; first += kWarpSize) {
    const int32_t step = first + lane_index();
    const int32_t within = direction == kForward ? step : chunks - 1 - step;
    Gates* gates =
        step < chunks ? &job.gates(job.chunk_of(piece, index, within).number, head) : nullptr;
    const float peak = gates != nullptr ? gates->gains[direction] : 0.0F;
    const float decay = gates != nullptr ? gates->whole_decay() : 1.0F;
    float size_at_start = 0;
    for (int lane = 0; lane < min(chunks - first, kWarpSize); ++lane) {
      if (lane == lane_index()) size_at_start = size;
      size = hypotf(size * __shfl_sync(kAllLanes, decay, lane), __shfl_sync(kAllLanes, peak, lane));
    }
    if (gates == nullptr) continue;
    gates->gains[direction] = gain_for(
        fmaxf(size_at_start, peak), direction == kForward ? kForwardExponent : kBackwardExponent);
  }
}

}  // namespace

void choose_gains(const Job<fp16>& job, Direction direction, Context& context) {
  constexpr std::size_t kSharedBytes = kWarps * sizeof(float);
  const int64_t heads = job.value_heads;
  launch(find_peaks, {job.chunks * heads, kThreads, kSharedBytes}, context, job, direction);
  launch(follow_peaks, {job.pieces.count * heads, kThreads, kSharedBytes}, context, job, direction);
}

}  // namespace seamcheck::optimized::cuda::gdn
