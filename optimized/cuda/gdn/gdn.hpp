#pragma once

#include "seamcheck/optimized/arguments.hpp"
#include "seamcheck/optimized/context.hpp"

namespace seamcheck::optimized::cuda {

void gdn_forward(const GdnForward& arguments, Context& context);
// Always repeats bit for bit.
void gdn_backward(const GdnBackward& arguments, Context& context);
void apply_transition(const ApplyTransition& arguments, Context& context);

// For sm_90 alone. They take the same workspace, and differ from the above only for K = 128.
void gdn_forward_on_hopper(const GdnForward& arguments, Context& context);
void gdn_backward_on_hopper(const GdnBackward& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda
