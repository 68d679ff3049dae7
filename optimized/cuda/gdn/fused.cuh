// The stages on Hopper, for K = V = 128. They stand in for those of job.cuh, with these
// differences:
//
// - A short chunk takes the last rows of its tiles and Gates, since the copy engine can fill only
//   the rows before a piece with zeros.
// - The tokens in Gates are in the order of place_of().
// - `states` and `solved` hold swizzled tiles: S^T or dS^T, and r or w, by value slice.
#pragma once

#include "optimized/cuda/common/hopper/card.hpp"
#include "optimized/cuda/gdn/job.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

constexpr int kSlices = 2;
constexpr int kDim = kSlices * kSlice;

template <class T>
bool serves(const Job<T>& job) {
  const auto can_copy = [](const View& view) { return !view.present() || hopper::can_map(view); };
  return job.key_dim == kDim && job.value_dim == kDim && job.pieces.rows > 0 && can_copy(job.q) &&
         can_copy(job.k) && can_copy(job.v) && can_copy(job.o) && can_copy(job.d_o) &&
         hopper::card_is_hopper();
}

template <class T>
void prepare_gates(const Job<T>& job, Context& context);
template <class T>
void scan(const Job<T>& job, Goal goal, Context& context);
// dq, dk, dv, dg and dbeta.
template <class T>
void differentiate(const Job<T>& job, Context& context);

}  // namespace seamcheck::optimized::cuda::gdn::fused
