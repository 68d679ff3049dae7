// Each op's passes on one rank. A backward pass keeps nothing from the forward pass but its
// outputs. Output padding is written elsewhere, except by the ops that move rows.
#pragma once

#include "optimized/parallel/rank.hpp"

namespace seamcheck::optimized::parallel {

void partition_forward(Rank& rank);
void partition_backward(Rank& rank);

void roll_forward(Rank& rank);
void roll_backward(Rank& rank);

void conv1d_forward(Rank& rank);
void conv1d_backward(Rank& rank);

// The scheme that will run. Throws Unsupported if the one asked for cannot serve the problem.
Scheme attention_scheme(const Problem& problem);
void attention_forward(Rank& rank);
void attention_backward(Rank& rank);

void qsa_compress_forward(Rank& rank);
void qsa_select_forward(Rank& rank);
void qsa_attention_forward(Rank& rank);
void qsa_attention_backward(Rank& rank);
void qsa_forward(Rank& rank);

Scheme gdn_scheme(const Problem& problem);
void gdn_forward(Rank& rank);
void gdn_backward(Rank& rank);

}  // namespace seamcheck::optimized::parallel
