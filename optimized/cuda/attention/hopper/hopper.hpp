// Dense attention for compute capability 9.0. Call a kernel only with arguments that it serves.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"

namespace seamcheck::optimized::cuda::hopper {

// These look at the current card, sizes and strides, so a sizing call gets the same answer.
bool serves(const AttentionForward& arguments);
bool serves(const AttentionBackward& arguments);

void attention(const AttentionForward& arguments, Context& context);
// Unless `deterministic`, it may sum dq in whatever order the blocks arrive.
void attention(const AttentionBackward& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda::hopper
