#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"

namespace seamcheck::optimized::cuda {

void norm_rotate(const NormRotate& arguments, Context& context);
// Each row's ids ascend.
void select_blocks(const SelectBlocks& arguments, Context& context);
void sparse_attention_forward(const SparseAttentionForward& arguments, Context& context);
// Always repeats bit for bit.
void sparse_attention_backward(const SparseAttentionBackward& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda
