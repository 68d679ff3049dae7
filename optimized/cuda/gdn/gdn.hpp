#pragma once

#include "seamcheck/optimized/arguments.hpp"
#include "seamcheck/optimized/context.hpp"

namespace seamcheck::optimized::cuda {

void gdn_forward(const GdnForward& arguments, Context& context);
// Always repeats bit for bit.
void gdn_backward(const GdnBackward& arguments, Context& context);
void apply_transition(const ApplyTransition& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda
