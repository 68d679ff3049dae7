// Sparse attention for compute capability 9.0. Call a kernel only with arguments that it serves.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"

namespace seamcheck::optimized::cuda::hopper {

constexpr int kSparseDim = 256;
constexpr int kSparseBlockKeys = 4;
constexpr int kSparseTileRows = 128;  // Each is one head of one query.

// These look at the current card and at sizes, so a sizing call gets the same answer.
bool serves(const SparseAttentionForward& arguments);
bool serves(const SparseAttentionBackward& arguments);

void attention(const SparseAttentionForward& arguments, Context& context);
// Unless `deterministic`, it sums dk and dv in whatever order the blocks arrive.
void attention(const SparseAttentionBackward& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda::hopper
