// A channel's dg is made of its own rows of S and D, so each row gets its own scales n and m. The
// terms are those of a head's dg, but they cancel less well. Kernels multiply q and k by their
// decays and then round them, so a pair of tokens is added to dg with one rounding and taken away
// with another. Only a token's term with itself has no decay, and cancels. Even that one does not
// if a floor for g lets the kernel factor every decay, as exp(a - b) = exp(a) exp(-b).
#include "reference/limits/gdn_channels.hpp"

#include <algorithm>
#include <cmath>

#include "reference/limits/gdn_scale.hpp"

namespace seamcheck::reference::limits::gdn {

Array channel_dg_limits(const HeadSizes& sizes, const std::vector<Factors>& factors,
                        const Precision& precision, const Roundoffs& roundoffs) {
  const ChannelSizes& of = sizes.channels.value();
  const int64_t length = std::ssize(sizes.tokens);
  const double root_v = std::sqrt(static_cast<double>(sizes.value_dim));
  const double own_share = of.has_floor ? 1 : kCancelledTerm * precision.w / roundoffs.unit;
  Array magnitudes(length, sizes.key_dim);
  Column n_before(length);
  Column n_after(length);
  Column squares(length);  // Of each token's terms.
  for (int64_t i = 0; i < sizes.key_dim; ++i) {
    EntryScale n(of.h0[i], roundoffs.state_floor, precision);
    for (int64_t t = 0; t < length; ++t) {
      n.decay(of.decay(t, i));
      n_before[t] = n.value();
      n.write(std::abs(sizes.tokens[t].beta) * of.k(t, i) * factors[t].r, of.state(t, i));
      n_after[t] = n.value();
    }

    EntryScale m(of.dht[i], roundoffs.gradient_floor, precision);
    for (int64_t t = length - 1; t >= 0; --t) {
      const double beta_k = std::abs(sizes.tokens[t].beta) * of.k(t, i);
      const double reads = std::hypot(of.q(t, i) * sizes.tokens[t].d_o, beta_k * factors[t].w);
      const double writes = beta_k * factors[t].r;
      const double m_later = m.value();
      m.write(reads, of.gradient(t, i));
      squares[t] = square(reads * n_before[t]) + square(writes * m_later) +
                   square(own_share * (reads * n_after[t] + writes * m.value()));
      const double terms = std::sqrt(squares.segment(t, std::min(kChunk, length - t)).sum());
      magnitudes(t, i) = root_v * (kStateProduct * m.value() * n_before[t] + terms);
      m.decay(of.decay(t, i));
    }
  }
  return kGradient * roundoffs.unit * (magnitudes + of.dg + roundoffs.gradient_floor);
}

}  // namespace seamcheck::reference::limits::gdn
