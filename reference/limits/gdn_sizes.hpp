// Takes the sizes that the limits of the gated delta rule are made from, as the recurrence runs.
#pragma once

#include <cmath>

#include "reference/limits/gdn.hpp"
#include "reference/ops/gdn.hpp"

namespace seamcheck::reference::limits::gdn {

template <class Values>
double rms(const Values& values) {
  return values.norm() / std::sqrt(values.size());
}

inline Row row_rms(const Matrix& state) { return state.rowwise().norm() / std::sqrt(state.cols()); }

class SizeRecorder {
 public:
  SizeRecorder(int64_t length, const Matrix& h0, const Matrix& dht)
      : sizes_{h0.rows(), h0.cols(), rms(h0), rms(dht), std::vector<TokenSizes>(length)},
        recent_keys_(Matrix::Zero(h0.rows(), kChunk)) {}

  // For the limits of dg, if each channel has its own.
  void record_channels(const Matrix& h0, const Matrix& dht, bool has_floor) {
    const Array zeros = Array::Zero(std::ssize(sizes_.tokens), h0.rows());
    sizes_.channels = {row_rms(h0), row_rms(dht), zeros, zeros,    zeros,
                       zeros,       zeros,        zeros, has_floor};
  }

  // Tokens come in order. `state` is the one after the token.
  void forward(int64_t t, const ops::gdn::Token& x, const ops::gdn::Step& y, const Matrix& state) {
    TokenSizes& at = sizes_.tokens[t];
    at.g = x.g.minCoeff(), at.decay = y.decay.maxCoeff(), at.beta = x.beta;
    at.q = x.q.norm(), at.k = x.k.norm(), at.v = rms(x.v);
    at.recalled = rms(y.recalled), at.r = rms(y.r), at.o = rms(y.o), at.state = rms(state);

    if (auto& channels = sizes_.channels) {
      channels->state.row(t) = row_rms(state), channels->decay.row(t) = y.decay;
      channels->q.row(t) = x.q.cwiseAbs(), channels->k.row(t) = x.k.cwiseAbs();
    }

    if (y.decay.minCoeff() < at.decay) recent_keys_.array().colwise() *= y.decay.array() / at.decay;
    recent_keys_.col(t % kChunk) = x.k;
    const auto keys = recent_keys_.leftCols(std::min(t + 1, kChunk));
    const Vector along_q = keys.transpose() * x.q;
    const Vector along_k = keys.transpose() * x.k;
    for (int64_t lag = 0; lag < keys.cols(); ++lag) {
      at.q_overlaps[lag] = along_q[(t - lag) % kChunk];
      at.k_overlaps[lag] = along_k[(t - lag) % kChunk];
    }
  }

  void backward(int64_t t, const Vector& d_o, const ops::gdn::Gradients& g) {
    TokenSizes& at = sizes_.tokens[t];
    at.gradient = g.row_norms.norm() / std::sqrt(sizes_.key_dim * sizes_.value_dim);
    at.d_o = rms(d_o), at.w = rms(g.w), at.dq = rms(g.dq);
    at.write = rms(g.write), at.erase = rms(g.erase);
    at.dg = g.dg.sum(), at.dbeta = g.dbeta;
    if (auto& channels = sizes_.channels) {
      channels->gradient.row(t) = g.row_norms / std::sqrt(sizes_.value_dim);
      channels->dg.row(t) = g.dg.cwiseAbs();
    }
  }

  const HeadSizes& sizes() const { return sizes_; }

 private:
  HeadSizes sizes_;
  Matrix recent_keys_;  // Token t is in column t % kChunk.
};

// Of each row of ht or dh0.
inline Column row_limits(const StateLimit& limit, const Array& state) {
  return limit.base + limit.share * norms(state) / std::sqrt(state.cols());
}

// Adds one value head's limit to a row's. The heads that share a key head err independently.
inline void add_head(double& total, double limit) { total = std::hypot(total, limit); }

// What a row of dq or dk may lose when the sum over those heads is stored.
inline double key_underflow(const Precision& precision) { return kGradient * precision.underflow; }

}  // namespace seamcheck::reference::limits::gdn
