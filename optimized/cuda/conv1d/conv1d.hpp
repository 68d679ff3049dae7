#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"

namespace seamcheck::optimized::cuda {

void conv_forward(const ConvForward& arguments, Context& context);
// Always repeats bit for bit.
void conv_backward(const ConvBackward& arguments, Context& context);

void conv_cache(const ConvCache& arguments, Context& context);
void conv_cache_gradient(const ConvCacheGradient& arguments, Context& context);

namespace conv {

// The same call without `x0`, on sequences that are longer by it: it lies in their halos, which
// come from the context.
ConvForward with_cache_as_halo(const ConvForward& given, Context& context);
// Finds `dx` again wherever `dxt` adds to it, so that the sum is rounded once.
void redo_last_gradients(const ConvBackward& arguments, Context& context);

}  // namespace conv

}  // namespace seamcheck::optimized::cuda
