// What a block of a scan has to do, and where its state comes from and goes.
#pragma once

#include "optimized/cuda/gdn/job.cuh"

namespace seamcheck::optimized::cuda::gdn {

// With S -> M S + B for a segment.
enum class Role {
  whole,   // From the true state.
  offset,  // B, from 0. The first segment starts from the true state, and so needs no M.
  factor,  // M, from I, without values.
};

// A block's work.
struct ScanTask {
  Role role;
  int32_t slice, head, segment;
  int32_t index;  // Of the piece.
  Piece piece;
  int32_t first_chunk, chunks;  // Within the piece.
  bool is_first, is_last, is_idle;

  template <class T>
  SEAMCHECK_HOST_DEVICE static int32_t slices(const Job<T>& job, Role role) {
    return role == Role::factor ? job.key_slices : job.value_slices;
  }
  template <class T>
  static int64_t count(const Job<T>& job, Role role) {
    return int64_t{job.most_segments.count} * job.value_heads * slices(job, role);
  }

  template <class T>
  __device__ ScanTask(const Job<T>& job, Direction direction, Role role, uint32_t block)
      : role(role),
        slice(block % slices(job, role)),
        head(block / slices(job, role) % job.value_heads),
        segment(block / slices(job, role) / job.value_heads) {
    const Segments segments = job.segments();
    const int32_t number = min(segment, segments.count - 1);
    const bool is_uncut = segments.count == job.pieces.count;
    const TablePlace place =
        is_uncut ? TablePlace{number, 0} : find_tile(job.pieces, segments.rows, number);
    index = place.entry;
    piece = job.pieces.device[index];
    first_chunk = place.row / kChunk;
    chunks = ceil_div(min(piece.rows - place.row, segments.rows), kChunk);
    const bool starts_piece = place.row == 0;
    const bool ends_piece = piece.rows - place.row <= segments.rows;
    is_first = direction == kForward ? starts_piece : ends_piece;
    is_last = direction == kForward ? ends_piece : starts_piece;
    is_idle = segment >= segments.count || (!starts_piece && place.row >= piece.rows) ||
              (role != Role::whole && is_last) || (role == Role::factor && is_first);
  }

  template <class T>
  __device__ Chunk chunk_at(const Job<T>& job, Direction direction, int32_t step) const {
    const int32_t within = direction == kForward ? step : chunks - 1 - step;
    return job.chunk_of(piece, index, first_chunk + within);
  }

  __device__ float* state_in(const View& view) const {
    return view.present() ? view.at<float>(0, index, head) : nullptr;
  }

  // These two are null for a state that is 0, is not wanted, or is on its way to M.
  template <class T>
  __device__ const float* starting_state(const Job<T>& job, Direction direction) const {
    if (is_first) return state_in(job.start(direction));
    if (role != Role::whole) return nullptr;
    return &job.scans[direction].carried(segment + (direction == kForward ? -1 : 1), head);
  }
  template <class T>
  __device__ float* ending_state(const Job<T>& job, Direction direction) const {
    if (role == Role::offset) return &job.scans[direction].carried(segment, head);
    return is_last ? state_in(job.end(direction)) : nullptr;
  }
};

// In both of these, for_each(columns, body) calls body(element, key, column) for the thread's
// elements of a state of that many columns. They are 0 before loading.
template <class T, class ForEach>
__device__ __forceinline__ void load_state(const Job<T>& job, const ScanTask& task,
                                           Direction direction, ForEach for_each) {
  if (direction == kForward && task.role == Role::factor) {
    return for_each(job.key_dim,
                    [](float& value, int key, int column) { value = key == column ? 1.0F : 0.0F; });
  }
  const float* from = task.starting_state(job, direction);
  if (from == nullptr) return;
  const int columns = job.value_dim;
  for_each(columns,
           [&](float& value, int key, int column) { value = from[key * columns + column]; });
}

template <class T, class ForEach>
__device__ __forceinline__ void store_state(const Job<T>& job, const ScanTask& task,
                                            Direction direction, float factor, ForEach for_each) {
  // M goes to both directions, and the forward one takes it transposed.
#pragma unroll 1
  for (int way = kForward; way <= (task.role == Role::factor ? kBackward : kForward); ++way) {
    float* to = task.ending_state(job, direction);
    int columns = job.value_dim;

    if (task.role == Role::factor && job.scans[way].runs) {
      to = &job.scans[way].factors(task.segment, task.head);
      columns = job.key_dim;
    }
    if (to == nullptr) continue;
    const bool transposes = task.role == Role::factor && way == kForward;
    const int key_stride = transposes ? 1 : columns;
    const int column_stride = transposes ? columns : 1;
    for_each(columns, [&](float& value, int key, int column) {
      to[key * key_stride + column * column_stride] = value * factor;
    });
  }
}

}  // namespace seamcheck::optimized::cuda::gdn
