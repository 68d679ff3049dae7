// The limits of the gated delta rule for one sequence and value head, from the sizes of what the
// recurrence met. They bound a row's RMS error.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "reference/limits.hpp"

namespace seamcheck::reference {

// In the notation of gdn.cpp. Sizes are RMS entries, except that q and k are lengths.
struct TokenSizes {
  double g, decay, beta;
  double q, k;                                // As the recurrence sees them: normed, and q scaled.
  double v, recalled, r, state, o;            // `recalled` is P^T k, and `state` S.
  double d_o, gradient, w, dq, write, erase;  // `gradient` is D, `write` D r, and `erase` P w.
  double dg, dbeta;
  // This token's q and k times the key that lies so many tokens back.
  std::array<double, limits::gdn::kChunk> q_overlaps, k_overlaps;
};

struct HeadSizes {
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  double h0 = 0;
  double dht = 0;
  std::vector<TokenSizes> tokens;
};

struct TokenLimits {
  double o, dq, dk, dv, dg, dbeta;
};

// A row of a state may be off by `base`, and by `share` of its own RMS.
struct StateLimit {
  double base = 0;
  double share = 0;
};

struct HeadLimits {
  std::vector<TokenLimits> tokens;
  StateLimit ht;
  StateLimit dh0;
};

HeadLimits gdn_limits(const HeadSizes& sizes, const Precision& precision, bool gradients);

}  // namespace seamcheck::reference
