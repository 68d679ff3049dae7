// The limits of the gated delta rule for one sequence and value head, from the sizes of what the
// recurrence met. They bound a row's RMS error.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "reference/arrays.hpp"
#include "reference/limits/precision.hpp"

namespace seamcheck::reference::limits::gdn {

// Normed q and k, each chunk's triangular inverse and score matrices, the written values, the
// state as an operand, and their gradients are rounded to the data's type. The state is carried
// from chunk to chunk in the accumulator's type.
inline constexpr double kOutput = 8;  // o and ht.
inline constexpr double kGradient = 8;
// Tokens whose rounding errors add up before the delta rule can correct them.
inline constexpr int64_t kChunk = 64;
// The share of those writes' root-sum-square that counts beside the state's own size.
inline constexpr double kWriteShare = 0.5;
// Where a key and its beta repeat, the inverse's errors have one sign. They add up by this much for
// each repeat, instead of as a root.
inline constexpr double kRepeatDrift = 1.0 / 8;
// For 16-bit data the inverse may be multiplied out in TF32. That truncates, so these errors have
// one sign wherever keys overlap.
inline constexpr double kInverseTruncation = 0x1p-10;
// The product of a state and its gradient, in dg, may be summed as a tree in the data's type.
inline constexpr double kStateProduct = 3;
// Decay is the exponential of a difference of running sums of g, each off by this many w of
// itself. A gate counts up to kStrongestGate: a sum that a harder reset swamps is an error.
inline constexpr double kGateSum = 2;
inline constexpr double kStrongestGate = 1e4;
// A decay applied token by token may be rounded the same way each time: w per token of memory.
inline constexpr double kDecayDrift = 0.25;
// A state that is declared to have 16 bits is rounded after each token. This many times the
// errors' root-sum-square is allowed, and as many times the changes that are too small to register.
inline constexpr double kStateRounding = 1.5;
// Kernels may sum dg from a chunk's end, out of terms that cancel exactly but for the accumulator's
// rounding, which is this many w of each.
inline constexpr double kCancelledTerm = 1;
// Underflows that one entry of a state collects.
inline constexpr double kUnderflows = 4;

// In the notation of ops/gdn.hpp. Sizes are RMS entries, except that q and k are lengths.
struct TokenSizes {
  double g, decay;  // Of all channels, the strongest gate and the mildest decay.
  double beta;
  double q, k;                                // As the recurrence sees them: normed, and q scaled.
  double v, recalled, r, state, o;            // `recalled` is P^T k, and `state` S.
  double d_o, gradient, w, dq, write, erase;  // `gradient` is D, `write` D r, and `erase` P w.
  double dg, dbeta;
  // This token's q and k times the key that lies so many tokens back, each of whose channels has
  // decayed by as much as it does beyond `decay`.
  std::array<double, kChunk> q_overlaps, k_overlaps;
};

// With a gate for each channel. A row is a token, and a column is a key channel.
struct ChannelSizes {
  Row h0, dht;            // The RMS of that row of each.
  Array state, gradient;  // The same for S and D.
  Array decay, q, k, dg;
  bool has_floor = false;  // Whether one was promised for g.
};

struct HeadSizes {
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  double h0 = 0;
  double dht = 0;
  std::vector<TokenSizes> tokens;
  std::optional<ChannelSizes> channels;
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
  Array channel_dg;  // With a gate for each channel, it replaces the tokens' dg.
};

HeadLimits head_limits(const HeadSizes& sizes, const Precision& precision, bool gradients);

}  // namespace seamcheck::reference::limits::gdn
