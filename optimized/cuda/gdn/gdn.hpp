#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"

namespace seamcheck::optimized::cuda {

void gdn_forward(const GdnForward& arguments, Context& context);
// Always repeats bit for bit.
void gdn_backward(const GdnBackward& arguments, Context& context);
void apply_transition(const ApplyTransition& arguments, Context& context);

// On sm_90, these take the fused kernels for K = V = 128. Otherwise they are the same as the above.
// Their workspace thus depends on the card.
void gdn_forward_on_hopper(const GdnForward& arguments, Context& context);
void gdn_backward_on_hopper(const GdnBackward& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda
