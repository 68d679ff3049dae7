// The stages on Hopper, for K = V = 128. They stand in for those of job.cuh, with these
// differences:
//
// - A short chunk takes the last rows of its tiles and Gates, since the copy engine can fill only
//   the rows before a piece with zeros.
// - The tokens in Gates are in the order of place_of().
// - `states` holds S^T or dS^T as swizzled tiles by value slice, and only at the edges of spans.
// - The inverses, P, r and w lie by token, mostly in the memory of dq, dk and dv: see Home.
// - They apply l2norm themselves.
#pragma once

#include "optimized/cuda/common/hopper/card.hpp"
#include "optimized/cuda/gdn/job.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

constexpr int kSlices = 2;
constexpr int kDim = kSlices * kSlice;

// The gradients take two chunks at a time, so half of the states need not be kept.
constexpr int kSpanChunks = 2;
constexpr int kSpan = kSpanChunks * kChunk;

// bf16 has fp32's range, so factors by token go wherever they cost least. Above all, q and k stay
// as they are, and their norms join the gates. For fp16, the first stage writes unit vectors.
template <class T>
constexpr bool kFolds = std::is_same_v<T, bf16>;

// A scan finds a chunk's inverse and P in a home, and leaves r or w in their place. If there are
// gradients, a key head's first two value heads have r in its dq and dk, and w is in dv.
enum Home { kInDq, kInDk, kForwardHome, kBackwardHome, kHomes };
constexpr int kHomesInKeys = kForwardHome;
constexpr int kGoals = 3;

// The edges within pieces come first. A piece's own edge has a state only if one is given.
template <class T>
SEAMCHECK_HOST_DEVICE int32_t inner_edges(const Job<T>& job) {
  return ceil_div(job.pieces.rows, kSpan);
}
template <class T>
int32_t kept_states(const Job<T>& job, Direction direction) {
  const View& start = direction == kForward ? job.h0 : job.dht;
  return inner_edges(job) + (start.present() ? job.pieces.count : 0);
}

constexpr int32_t kNotKept = -1;

// The place in `states` of the state before `row`, a multiple of kChunk.
template <class T>
__device__ __forceinline__ int32_t place_of_state(const Job<T>& job, Direction direction,
                                                  const Piece& piece, int32_t index, int32_t row) {
  if (row > 0 && row < piece.rows) {
    return row % kSpan == 0 ? (piece.offset + row) / kSpan : kNotKept;
  }
  return job.start(direction).present() ? inner_edges(job) + index : kNotKept;
}

template <class T>
bool serves(const Job<T>& job) {
  const auto can_copy = [](const View& view) { return !view.present() || hopper::can_map(view); };
  return job.key_dim == kDim && job.value_dim == kDim && job.pieces.rows > 0 && can_copy(job.q) &&
         can_copy(job.k) && can_copy(job.v) && can_copy(job.o) && can_copy(job.d_o) &&
         can_copy(job.dq) && can_copy(job.dk) && can_copy(job.dv) && hopper::card_is_hopper();
}

template <class T>
void prepare(const Job<T>& job, Context& context);
template <class T>
void scan(const Job<T>& job, Goal goal, Context& context);
// dq, dk, dv, dg and dbeta.
template <class T>
void differentiate(const Job<T>& job, Context& context);

}  // namespace seamcheck::optimized::cuda::gdn::fused
