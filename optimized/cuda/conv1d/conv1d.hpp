#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"

namespace seamcheck::optimized::cuda {

void conv_forward(const ConvForward& arguments, Context& context);
// Always repeats bit for bit.
void conv_backward(const ConvBackward& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda
