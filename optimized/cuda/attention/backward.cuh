// The steps of attention's backward pass, each in a file of its own so that they compile side by
// side.
#pragma once

#include "seamcheck/optimized/arguments.hpp"
#include "seamcheck/optimized/context.hpp"
#include "seamcheck/optimized/cuda/attention/rows.cuh"

namespace seamcheck::optimized::cuda {

// Takes the result from the context, indexed by statistics_index().
const Statistics* compute_statistics(const AttentionBackward& arguments, Context& context);

void dense_key_gradients(const AttentionBackward& arguments, const Statistics* statistics,
                         Context& context);

}  // namespace seamcheck::optimized::cuda
