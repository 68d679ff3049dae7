// The steps of attention's backward pass, each in a file of its own so that they compile side by
// side.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"
#include "optimized/cuda/attention/rows.cuh"

namespace seamcheck::optimized::cuda {

// Takes the result from the context, indexed by statistics_index().
const Statistics* compute_statistics(const AttentionBackward& arguments, Context& context);

// Into how many parts to cut each group of query heads, where whole groups give `blocks` blocks.
int32_t count_group_parts(const AttentionBackward& arguments, int64_t blocks);
// Its dk and dv come from the context, and have a head for each part.
AttentionBackward with_partial_gradients(AttentionBackward arguments, int32_t parts,
                                         Context& context);
void sum_partial_gradients(const AttentionBackward& partial, const AttentionBackward& whole,
                           Context& context);

void dense_key_gradients(const AttentionBackward& arguments, const Statistics* statistics,
                         Context& context);

}  // namespace seamcheck::optimized::cuda
