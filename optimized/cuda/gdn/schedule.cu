// What depends on the lengths of a batch's pieces is decided on the card, by one block.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/gdn/job.cuh"

namespace seamcheck::optimized::cuda::gdn {
namespace {

constexpr int kThreads = kPiecesPerBatch;

struct Shared {
  int32_t longest, all_chunks, busy_segments;
  int32_t chunks[kMostSegments];  // Of each segment, or -1 if it is idle.
};

__global__ void __launch_bounds__(kThreads)
    write_schedule(const Table<Piece> given, int32_t even_share, Schedule* schedule) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int32_t index = threadIdx.x;
  if (index == 0) shared.longest = shared.all_chunks = shared.busy_segments = 0;
  for (int i = index; i < kMostSegments; i += kThreads) shared.chunks[i] = -1;
  Piece piece;
  if (index < given.count) {
    piece = given.device[index];
    piece.offset -= given.device[0].offset;
    schedule->pieces[index] = piece;
  }
  __syncthreads();
  const int32_t longest = __reduce_max_sync(kAllLanes, piece.rows);
  const int32_t chunks = __reduce_add_sync(kAllLanes, ceil_div(piece.rows, kChunk));
  if (lane_index() == 0) {
    atomicMax(&shared.longest, longest);
    atomicAdd(&shared.all_chunks, chunks);
  }
  __syncthreads();

  const int32_t segment_rows = segment_rows_for(shared.longest, even_share);
  const int32_t rows = held_rows(given) - given.device[0].offset;
  const int32_t count = rows / segment_rows + given.count;
  if (index < given.count) {
    const int32_t own = segments_of(piece, segment_rows);
    for (int32_t i = 0; i < own; ++i) {
      shared.chunks[first_tile(piece, index, segment_rows) + i] =
          ceil_div(min(piece.rows - i * segment_rows, segment_rows), kChunk);
    }
    atomicAdd(&shared.busy_segments, own);
  }
  __syncthreads();
  for (int32_t segment = index; segment < count; segment += kThreads) {
    const int32_t own = shared.chunks[segment];
    int32_t place = 0;
    for (int32_t other = 0; other < count; ++other) {
      place += shared.chunks[other] + (other < segment ? 1 : 0) > own ? 1 : 0;
    }
    schedule->longest_first[place] = segment;
  }
  if (index == 0) {
    schedule->segments = {segment_rows, count, shared.busy_segments,
                          ceil_div(min(shared.longest, segment_rows), kChunk), shared.all_chunks};
  }
}

}  // namespace

void make_schedule(const Table<Piece>& pieces, int32_t even_share, Schedule* schedule,
                   Context& context) {
  launch(write_schedule, {1, kThreads, sizeof(Shared)}, context, pieces, even_share, schedule);
}

}  // namespace seamcheck::optimized::cuda::gdn
