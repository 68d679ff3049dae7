#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"

namespace seamcheck::optimized::cuda {

void attention_forward(const AttentionForward& arguments, Context& context);
// Always repeats bit for bit.
void attention_backward(const AttentionBackward& arguments, Context& context);
void sink_gradient(const SinkGradient& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda
