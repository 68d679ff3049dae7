// Where one stage leaves its tiles by token for the next: see Home in fused.cuh.
#pragma once

#include "optimized/cuda/gdn/hopper/tiles.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

// An absent view gets no map, and is never copied.
inline CUtensorMap map_chunks(const View& view, int rows = kChunk) {
  return view.present() ? map_panels(view, rows) : CUtensorMap{};
}

struct HomeMaps {
  CUtensorMap maps[kHomes];

  explicit HomeMaps(const View (&homes)[kHomes], int rows = kChunk) {
    for (int home = 0; home < kHomes; ++home) maps[home] = map_chunks(homes[home], rows);
  }
};

// Of the value head that is `member` of its key head's group.
struct HomeOfHead {
  Home home;
  int32_t head;
  bool is_scratch;

  HomeOfHead() = default;

  template <class T>
  __device__ __forceinline__ HomeOfHead(const Job<T>& job, Direction direction, int32_t key_head,
                                        int32_t member) {
    const int32_t in_keys = job.dq.present() && direction == kForward ? kHomesInKeys : 0;
    home = static_cast<Home>(member < in_keys ? member : kForwardHome + direction);
    head = member < in_keys ? key_head : key_head * (job.group - in_keys) + member - in_keys;
    is_scratch = home == kForwardHome || !job.dq.present();
  }

  // From the corner in q, and the offset of its first token among the rows of all pieces.
  __device__ __forceinline__ Corner corner(const Corner& in_q, int32_t offset) const {
    return {in_q.row, is_scratch ? offset : in_q.first_token, head, is_scratch ? 0 : in_q.batch};
  }
  __device__ __forceinline__ Corner corner(const Chunk& chunk) const {
    return corner(corner_of(chunk, 0), chunk.piece.offset + chunk.first_row);
  }
};

// The tile's first row, which may be a skipped one.
template <class T>
__device__ __forceinline__ T* rows_at(const View& view, const Corner& corner) {
  return view.at<T>(corner.batch, corner.first_token + corner.row, corner.head);
}

// A warp stores those rows of a tile that are not skipped, which the copy engine cannot do.
template <class T, int kUnroll, int kRows>
__device__ __forceinline__ void store_last_rows(const View& view, int column, const Corner& corner,
                                                const Panels<kRows, kSlice>& tile) {
  T* rows = rows_at<T>(view, corner) + column;
#pragma unroll kUnroll
  for (int vector = -corner.row * kVectorsPerLine + lane_index(); vector < kRows * kVectorsPerLine;
       vector += kWarpSize) {
    T* row = rows + vector / kVectorsPerLine * view.token_stride;
    *reinterpret_cast<uint4*>(row + column_of_vector(vector)) = vector_at(tile, vector);
  }
}

// In bf16 the backward scan finds beta w, and so leaves dv itself. Otherwise, and where dbeta could
// not be had back from that, it finds w, and the gradients finish dv.
template <class T>
__device__ __forceinline__ bool scan_applies(float beta) {
  return kFolds<T> && fabsf(beta) >= 0x1p-40F;
}
template <class T>
__device__ __forceinline__ float applied_part(float beta) {
  return scan_applies<T>(beta) ? beta : 1.0F;
}
template <class T>
__device__ __forceinline__ float remaining_part(float beta) {
  return scan_applies<T>(beta) ? 1.0F : beta;
}

}  // namespace seamcheck::optimized::cuda::gdn::fused
