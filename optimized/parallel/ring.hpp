// Ring attention: queries stay, and the shards of k and v go once round the ranks.
#pragma once

#include "optimized/parallel/rank.hpp"

namespace seamcheck::optimized::parallel {

// Each takes the arguments that would attend to the rank's own shard alone.
void ring_forward(Rank& rank, const AttentionForward& own);
void ring_backward(Rank& rank, const AttentionBackward& own);

}  // namespace seamcheck::optimized::parallel
