// Every output reads the state S, or its gradient D, along a vector. The reading has two errors.
//
// One comes from the entries. They err by as much as the largest that the state has been, since
// only decay surely removes an error: that scale is n for S and m for D. The other comes from the
// last chunk's writes, which kernels read apart from the state. Their errors add up even where the
// writes cancel, and reach a reader as far as its vector overlaps theirs.
//
// With a gate for each channel, no error outlasts the mildest channel, so its decay stands for all.
// Only dg is then judged channel by channel, in gdn_channels.cpp.
#include "reference/limits/gdn.hpp"

#include <algorithm>
#include <cmath>

#include "reference/limits/gdn_channels.hpp"
#include "reference/limits/gdn_scale.hpp"

namespace seamcheck::reference::limits::gdn {
namespace {

// Of the terms that cancel in dg, those between two keys may have beta k rounded on one side alone,
// as in flash-linear-attention. That is one rounding, and so this share of what kGradient allows.
constexpr double kOneSidedRounding = 1.0 / 8;

// How much of the entries' errors a reading gets. They lie where the state does, so a vector that
// is aligned with the state gets more of them than its length suggests.
double reach(double length, double result, double state) {
  return length + (state > 0 ? result / state : 0);
}

StateLimit state_limit(double factor, double scale, double state) {
  return {factor * scale, state > 0 ? factor * scale / state : 0};
}

class Magnitudes {
 public:
  Magnitudes(const HeadSizes& sizes, const Precision& precision)
      : sizes_(sizes),
        tokens_(sizes.tokens),
        length_(std::ssize(tokens_)),
        root_k_(std::sqrt(static_cast<double>(sizes.key_dim))),
        root_v_(std::sqrt(static_cast<double>(sizes.value_dim))),
        precision_(precision),
        unit_(precision.unit(sizes.key_dim + sizes.value_dim) + decay_unit()),
        truncation_(precision.narrow ? kInverseTruncation / precision.u : 0),
        readings_(length_) {}

  void forward(HeadLimits& limits) {
    const double floor = underflow_scale(&TokenSizes::v, &TokenSizes::r);
    EntryScale n(sizes_.h0, floor, precision_);
    double state = sizes_.h0;
    for (int64_t t = 0; t < length_; ++t) {
      const TokenSizes& x = tokens_[t];
      Readings& at = readings_[t];
      at.written = std::abs(x.beta) * std::max(x.r, x.v);
      n.decay(x.decay);

      double along_q = 0;
      double along_k = 0;
      double overlapping = 0;
      double decay = 1;
      for (int64_t lag = 1; lag < std::min(t + 1, kChunk); ++lag) {
        decay *= tokens_[t - lag + 1].decay;
        along_q += square(decay * readings_[t - lag].written * x.q_overlaps[lag]);
        along_k += square(decay * readings_[t - lag].written * x.k_overlaps[lag]);
        overlapping += decay * std::abs(tokens_[t - lag].beta) * square(x.k_overlaps[lag]);
      }
      // Here a truncated inverse multiplies independent values, so it grows their variance.
      const double drift = std::max(1.0, kRepeatDrift * truncation_ * overlapping);
      along_q *= drift;
      along_k *= drift;
      n.include(std::sqrt(along_k), x.k, root_k_);
      at.n_before = n.value();
      n.write(x.k / root_k_ * at.written, x.state);
      at.n_after = n.value();

      const double q_reach = reach(x.q, x.o, x.state);
      at.o_before = std::max(at.n_before * q_reach, std::sqrt(along_q));
      at.o =
          std::max(at.n_after * q_reach, std::sqrt(along_q + square(at.written * x.q_overlaps[0])));
      at.recalled =
          std::max(at.n_before * reach(x.k, x.recalled, x.decay * state), std::sqrt(along_k));
      limits.tokens[t].o = kOutput * unit_ * (at.o + floor);
      state = x.state;
    }
    limits.ht = state_limit(kOutput * unit_, n.value(), state);
  }

  void backward(HeadLimits& limits) const {
    const double factor = kGradient * unit_;
    const double floor = underflow_scale(&TokenSizes::d_o, &TokenSizes::w);
    EntryScale scale(sizes_.dht, floor, precision_);
    double gradient = sizes_.dht;
    std::vector<GateTerms> terms(length_);
    std::vector<Factors> factors(length_);
    for (int64_t t = length_ - 1; t >= 0; --t) {
      const TokenSizes& x = tokens_[t];
      const Readings& at = readings_[t];
      const double beta = std::abs(x.beta);
      const double along_k = later_writes(t);
      scale.include(along_k, x.k, root_k_);
      const double m_later = scale.value();
      scale.write(std::hypot(x.q * x.d_o, beta * x.k * x.w) / root_k_, x.gradient);
      const double m = scale.value();
      scale.decay(x.decay);
      gradient = x.decay * x.gradient;

      const double k_reach = reach(x.k, x.w, x.gradient);
      const double w_later = std::max(m_later * k_reach, along_k);
      const double w = std::max(m * k_reach, std::hypot(along_k, x.d_o * x.q_overlaps[0]));
      const double d_o = root_v_ * x.d_o;
      const double r = root_v_ * std::hypot(x.v, x.r, at.recalled);

      TokenLimits& limit = limits.tokens[t];
      limit.dq = factor * (at.n_after * reach(d_o, x.dq, x.state) + floor);
      limit.dv = factor * (beta * w + floor);
      limit.dk = factor * (beta * (m * r + x.write + at.n_before * root_v_ * w + x.erase) + floor);
      limit.dbeta = factor * (w * r + std::abs(x.dbeta) + floor);

      factors[t] = {.r = r / root_v_, .w = w};
      const double recalling = beta * root_v_ * w * at.recalled;
      terms[t] = {.reading = std::hypot(d_o * at.o_before, recalling),
                  .recalling = recalling,
                  .being_read = beta * r * w_later,
                  .own = d_o * at.o + beta * r * w};
      const double state_product = kStateProduct * m * at.n_before * root_k_ * root_v_;
      limit.dg =
          factor * (state_product + std::abs(x.dg) + floor) + kGradient * gate_error(terms, t);
    }
    limits.dh0 = state_limit(factor, scale.value(), gradient);
    if (!sizes_.channels) return;
    const double state_floor = underflow_scale(&TokenSizes::v, &TokenSizes::r);
    limits.channel_dg = channel_dg_limits(sizes_, factors, precision_, {unit_, state_floor, floor});
  }

 private:
  // Magnitudes of one token. `before` is without its own write.
  struct Readings {
    double written, n_before, n_after, o_before, o, recalled;
  };

  // The magnitudes of the terms of dg that a token forms: with earlier tokens (and the part of
  // those that its key forms), with later ones, and with itself.
  struct GateTerms {
    double reading, recalling, being_read, own;
  };

  // dg of token t is the sum over the paths from before its gate to after it, so the rounding of a
  // later token's terms counts as far as it survives the gates between. Kernels also add and
  // subtract the paths that start after t. Most are the same number both times, however they were
  // rounded, and leave only the accumulator's error.
  double gate_error(const std::vector<GateTerms>& terms, int64_t t) const {
    const double cancelled = kCancelledTerm * precision_.w;
    double variance = 0;
    double decay = 1;
    for (int64_t s = t; s < std::min(t + kChunk, length_); ++s) {
      variance += square(std::max(std::max(unit_ * decay, cancelled) * terms[s].reading,
                                  kOneSidedRounding * precision_.u * terms[s].recalling));
      decay *= tokens_[s].decay;
      variance += square(std::max(unit_ * decay, cancelled) * terms[s].being_read);
      variance += square(cancelled * terms[s].own);
    }
    return std::sqrt(variance);
  }

  // The magnitude of the next chunk's writes to D, read along this token's key.
  double later_writes(int64_t t) const {
    double variance = 0;
    double repeats = 0;
    double overlapping = 0;
    double decay = 1;
    for (int64_t lag = 1; lag < std::min(length_ - t, kChunk); ++lag) {
      const TokenSizes& later = tokens_[t + lag];
      decay *= later.decay;
      const double erased = decay * later.beta * later.k_overlaps[lag];
      variance += square(decay * later.d_o * later.q_overlaps[lag]) + square(erased * later.w);
      overlapping += std::abs(erased * later.k_overlaps[lag]);
      if (repeats_previous(t + lag)) repeats += std::abs(erased);
    }
    return std::sqrt(variance) *
           std::max(1.0, kRepeatDrift * std::max(repeats, truncation_ * overlapping));
  }

  // Such a token's row of the triangular inverse is rounded just as the one before it.
  bool repeats_previous(int64_t t) const {
    const TokenSizes& x = tokens_[t];
    const TokenSizes& previous = tokens_[t - 1];
    return std::abs(x.beta - previous.beta) <= 2 * precision_.u * std::abs(x.beta) &&
           x.k_overlaps[1] >= (1 - 2 * precision_.u) * x.k * previous.k;
  }

  // The relative error of a decay.
  double decay_unit() const {
    const auto strength = [&](int64_t t) {
      return t < 0 ? 0 : std::min(-tokens_[t].g, kStrongestGate);
    };
    double gate_sum = 0;
    double largest_gate_sum = 0;
    double memory = 0;
    double longest_memory = 0;
    for (int64_t t = 0; t < length_; ++t) {
      gate_sum += strength(t) - strength(t - kChunk);
      largest_gate_sum = std::max(largest_gate_sum, gate_sum);
      memory = memory * tokens_[t].decay + 1;
      longest_memory = std::max(longest_memory, memory);
    }
    return precision_.w * (kGateSum * largest_gate_sum + kDecayDrift * longest_memory);
  }

  // The size of an entry whose rounding equals what underflow costs: in the entry itself, or in a
  // decayed factor that the sizes `a` and `b` multiply.
  double underflow_scale(double TokenSizes::*a, double TokenSizes::*b) const {
    double largest = 0;
    for (const TokenSizes& token : tokens_) largest = std::max({largest, token.*a, token.*b});
    return kUnderflows * precision_.underflow / precision_.u * (1 + largest);
  }

  const HeadSizes& sizes_;
  const std::vector<TokenSizes>& tokens_;
  int64_t length_;
  double root_k_;
  double root_v_;
  Precision precision_;
  double unit_;
  double truncation_;  // Of the triangular inverse, in u.
  std::vector<Readings> readings_;
};

}  // namespace

HeadLimits head_limits(const HeadSizes& sizes, const Precision& precision, bool gradients) {
  HeadLimits limits{.tokens = std::vector<TokenLimits>(sizes.tokens.size())};
  Magnitudes magnitudes(sizes, precision);
  magnitudes.forward(limits);
  if (gradients) magnitudes.backward(limits);
  return limits;
}

}  // namespace seamcheck::reference::limits::gdn
