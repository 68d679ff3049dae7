// Passes the state through a piece's segments, by S -> M S + B in fp32. Nothing is dropped, however
// far it has decayed. A block takes a few columns, and its threads share the rows and the depth.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/gdn/job.cuh"

namespace seamcheck::optimized::cuda::gdn {
namespace {

constexpr int kThreads = 512;
constexpr int kColumns = 8;
constexpr int kMostKeys = 256;
constexpr int kAhead = 16;  // Factors that a thread fetches before it waits for the state.

struct alignas(16) Columns {
  float values[kColumns];
};

struct Shared {
  Columns state[kMostKeys];
  Columns parts[kThreads];
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) chain(const __grid_constant__ Job<T> job) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int keys = job.key_dim;
  const int strips = job.value_dim / kColumns;
  // A direction's blocks are neighbours, so that they spread over the card if the other is idle.
  const auto direction = static_cast<Direction>(blockIdx.x / (gridDim.x / 2));
  const uint32_t block = blockIdx.x % (gridDim.x / 2);
  const int strip = block % strips;
  const int32_t head = block / strips % job.value_heads;
  const int32_t index = block / strips / job.value_heads;
  const ScanScratch<T>& scan = job.scans[direction];
  const Piece piece = job.pieces.device[index];
  const int32_t segment_rows = job.segments().rows;
  const int32_t count = segments_of(piece, segment_rows);
  // The first segment has started from the true state, and the last hands nothing on.
  if (!scan.runs || count <= 2) return;

  const int32_t first = first_tile(piece, index, segment_rows);
  const auto segment = [&](int32_t step) {
    return first + (direction == kForward ? step : count - 1 - step);
  };
  const int parts = kThreads / keys;
  const int part = threadIdx.x / keys;
  const int row = threadIdx.x % keys;
  const auto carried = [&](int32_t step) -> Columns& {
    return reinterpret_cast<Columns*>(&scan.carried(segment(step), head))[row * strips + strip];
  };

  if (part == 0) shared.state[row] = carried(0);
  for (int32_t step = 1; step < count - 1; ++step) {
    Columns sum = part == 0 ? carried(step) : Columns{};
    const float* factors = &scan.factors(segment(step), head, row);
    const int first_key = part < parts ? part : keys;
    float fetched[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int j = first_key + i * parts;
      fetched[i] = j < keys ? factors[j * keys] : 0.0F;
    }
    __syncthreads();
    const auto add = [&](float factor, int j) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) sum.values[c] += factor * shared.state[j].values[c];
    };
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first_key + i * parts < keys) add(fetched[i], first_key + i * parts);
    }
#pragma unroll 16
    for (int j = first_key + kAhead * parts; j < keys; j += parts) add(factors[j * keys], j);
    shared.parts[threadIdx.x] = sum;
    __syncthreads();
    if (part != 0) continue;
    for (int other = 1; other < parts; ++other) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c)
        sum.values[c] += shared.parts[other * keys + row].values[c];
    }
    shared.state[row] = carried(step) = sum;
  }
}

}  // namespace

template <class T>
void chain_segments(const Job<T>& job, Context& context) {
  const int64_t blocks =
      int64_t{job.pieces.count} * job.value_heads * (job.value_dim / kColumns) * 2;
  launch(chain<T>, {blocks, kThreads, sizeof(Shared)}, context, job);
}

template void chain_segments(const Job<bf16>&, Context&);
template void chain_segments(const Job<fp16>&, Context&);

}  // namespace seamcheck::optimized::cuda::gdn
