// The gated delta rule over contiguous shards, where a sequence's state crosses ranks.
#pragma once

#include "optimized/parallel/rank.hpp"

namespace seamcheck::optimized::parallel {

// In the arguments, token views hold the rank's part of `shards`, states are whole, and the table
// is left out.
void pass_states_forward(Rank& rank, const Shards& shards, GdnForward arguments);
void pass_states_backward(Rank& rank, const Shards& shards, GdnBackward arguments);

}  // namespace seamcheck::optimized::parallel
