// The gated delta rule, for one token of one value head. The state S is K x V.
//
//   P = diag(exp g) S    r = v - P^T k    S = P + beta k r^T    o = S^T q
//
// g has an entry for each key channel, as in Kimi Delta Attention. A head's one gate is the same in
// all of them, and its gradient is their sum.
#pragma once

#include <cmath>

#include "reference/arrays.hpp"

namespace seamcheck::reference::ops::gdn {

struct Token {
  Vector q;  // Times `scale`. With the option l2norm, q and k have been through l2norm() first.
  Vector k, v, g;
  double beta;
};

inline auto outer(const Vector& a, const Vector& b) { return a.lazyProduct(b.transpose()); }

struct Step {
  Vector decay;     // exp g
  Vector recalled;  // P^T k
  Vector r, o;
};

// Moves the state `s` past the token.
inline Step forward(Matrix& s, const Token& x) {
  Step y;
  y.decay = x.g.unaryExpr([](double g) { return std::exp(g); });
  y.recalled = s.transpose() * y.decay.cwiseProduct(x.k);
  y.r = x.v - y.recalled;
  s = y.decay.asDiagonal() * s + outer(x.k, x.beta * y.r);
  y.o = s.transpose() * x.q;
  return y;
}

struct Gradients {
  Vector w;      // D^T k, where D is the gradient of the new state, this token's output included.
  Vector write;  // D r
  Vector erase;  // P w
  Vector row_norms;  // Of D.
  Vector dq, dk, dv, dg;
  double dbeta;
};

// Moves the state's gradient `d` back past the token, which took the state from `before` to
// `after`.
inline Gradients backward(Matrix& d, const Token& x, const Step& y, const Matrix& before,
                          const Matrix& after, const Vector& d_o) {
  Gradients g;
  // Through o = S^T q.
  g.dq = after * d_o;
  d += outer(x.q, d_o);
  g.row_norms = d.rowwise().norm();
  // Through S = P + beta k r^T and r = v - P^T k.
  g.w = d.transpose() * x.k;
  g.write = d * y.r;
  g.erase = y.decay.cwiseProduct(before * g.w);
  g.dk = x.beta * (g.write - g.erase);
  g.dv = x.beta * g.w;
  g.dbeta = g.w.dot(y.r);
  // Through P = diag(exp g) S, whose gradient is D - k dv^T.
  d = y.decay.asDiagonal() * (d - outer(x.k, g.dv));
  g.dg = d.cwiseProduct(before).rowwise().sum();
  return g;
}

inline double l2norm_divisor(const Vector& x) { return std::sqrt(x.squaredNorm() + 1e-6); }

inline Vector l2norm(const Vector& x) { return x / l2norm_divisor(x); }

inline Vector l2norm_backward(const Vector& x, const Vector& dy) {
  const Vector y = l2norm(x);
  return (dy - y * y.dot(dy)) / l2norm_divisor(x);
}

}  // namespace seamcheck::reference::ops::gdn
