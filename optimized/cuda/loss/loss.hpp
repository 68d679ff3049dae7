#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"

namespace seamcheck::optimized::cuda {

void loss_sums(const LossSums& arguments, Context& context);
void loss_forward(const LossForward& arguments, Context& context);
void loss_backward(const LossBackward& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda
