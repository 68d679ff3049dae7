// The gated delta rule with a decay for each channel of the keys (KDA), on one piece and head.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/cpu/gdn_chunk.hpp"

namespace seamcheck::optimized::cpu {

void kda_forward(const GdnForward& args, const GdnHead& source);
// `dq` and `dk` get this head's shares, before `l2norm`, with a row for each token of the piece.
void kda_backward(const GdnBackward& args, const GdnHead& source, const Matrix& dq,
                  const Matrix& dk);

}  // namespace seamcheck::optimized::cpu
