// Softmax attention for one key head. A row of q, o and do is a query; a row of k and v is a key.
//
//   S = scale Q K^T    P = softmax(S) over the visible keys    O = P V    lse = log(rowsum(exp S))
//
// A softcap c makes S = c tanh(scale Q K^T / c). A sink is one more score in each row, whose value
// is 0.
//
// Only the softmax needs a query's whole row. The other functions take any tile of the keys: o and
// dq are sums over those tiles, as dk and dv are over blocks of queries.
#pragma once

#include <algorithm>
#include <cmath>

#include "reference/arrays.hpp"
#include "reference/range.hpp"

namespace seamcheck::reference::ops::attention {

// Whether the query of a row sees the key of a column.
using Visible = Eigen::Array<bool, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// The positions from `left` before `diagonal` to `right` after it, in a sequence of `length`.
inline Range window(int64_t diagonal, int64_t left, int64_t right, int64_t length) {
  return {std::clamp<int64_t>(diagonal - left, 0, length),
          std::clamp<int64_t>(diagonal + right + 1, 0, length)};
}

struct Scoring {
  double scale = 1;
  double softcap = 0;  // 0 for none.
};

inline Array scores(const Array& q, const Array& k, const Scoring& scoring) {
  Array s = scoring.scale * matmul(q, k.transpose());
  if (scoring.softcap > 0) s = scoring.softcap * (s / scoring.softcap).tanh();
  return s;
}

// No limit can tell e^-140 from 0, and the squares of far smaller weights are slow subnormals.
inline constexpr double kLeastExponent = -140;

struct Softmax {
  Array p;
  Column lse;
};

// A sink of -inf is none. A query that sees no key gets weights of 0, and its sink as its lse.
inline Softmax softmax(const Array& s, const Visible& visible, const Column& sinks) {
  Softmax result{Array::Zero(s.rows(), s.cols()), sinks};
  for (int64_t i = 0; i < s.rows(); ++i) {
    if (!visible.row(i).any()) continue;
    const double row_max =
        std::max(visible.row(i).select(s.row(i), -kInfinity).maxCoeff(), sinks[i]);
    Row weights = (s.row(i) - row_max).max(kLeastExponent).min(0.0).exp();
    weights = visible.row(i).select(weights, 0.0);
    const double row_sum = weights.sum() + std::exp(sinks[i] - row_max);
    result.p.row(i) = weights / row_sum;
    result.lse[i] = row_max + std::log(row_sum);
  }
  return result;
}

// Any columns of P, from an lse that is known.
inline Array weights(const Array& s, const Visible& visible, const Column& lse) {
  return visible.select((s.colwise() - lse).max(kLeastExponent).min(0.0).exp(), 0.0);
}

inline Array output(const Array& p, const Array& v) { return matmul(p, v); }

struct Gradients {
  Array dp;     // Less its mean under P.
  Array slope;  // Of the softcap, if there is one.
  Array ds, dq, dk, dv;
};

inline Gradients backward(const Array& q, const Array& k, const Array& v, const Scoring& scoring,
                          const Array& p, const Array& o, const Array& d_o) {
  const Column delta = (d_o * o).rowwise().sum();
  Gradients g;
  g.dv = matmul(p.transpose(), d_o);
  g.dp = matmul(d_o, v.transpose()).colwise() - delta;
  g.ds = p * g.dp;
  if (scoring.softcap > 0) {
    g.slope = 1 - (scores(q, k, scoring) / scoring.softcap).square();
    g.ds *= g.slope;
  }
  g.dq = scoring.scale * matmul(g.ds, k);
  g.dk = scoring.scale * matmul(g.ds.transpose(), q);
  return g;
}

// Each query's part of its sink's gradient.
inline Column sink_gradients(const Column& sinks, const Column& lse, const Array& o,
                             const Array& d_o) {
  return -(sinks - lse).exp() * (d_o * o).rowwise().sum();
}

}  // namespace seamcheck::reference::ops::attention
