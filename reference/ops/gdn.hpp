// The gated delta rule, for one token of one value head. The state S is K x V.
//
//   P = exp(g) S    r = v - P^T k    S = P + beta k r^T    o = S^T q
#pragma once

#include <cmath>

#include "reference/arrays.hpp"

namespace seamcheck::reference::ops::gdn {

struct Token {
  Vector q;  // Times `scale`. With the option l2norm, q and k have been through l2norm() first.
  Vector k, v;
  double g, beta;
};

inline auto outer(const Vector& a, const Vector& b) { return a.lazyProduct(b.transpose()); }

struct Step {
  Vector recalled;  // P^T k
  Vector r, o;
};

// Moves the state `s` past the token.
inline Step forward(Matrix& s, const Token& x) {
  const double decay = std::exp(x.g);
  Step y;
  y.recalled = decay * (s.transpose() * x.k);
  y.r = x.v - y.recalled;
  s = decay * s + outer(x.k, x.beta * y.r);
  y.o = s.transpose() * x.q;
  return y;
}

struct Gradients {
  Vector w;      // D^T k, where D is the gradient of the new state, this token's output included.
  Vector write;  // D r
  Vector erase;  // P w
  double norm;   // Of D.
  Vector dq, dk, dv;
  double dg, dbeta;
};

// Moves the state's gradient `d` back past the token, which took the state from `before` to
// `after`.
inline Gradients backward(Matrix& d, const Token& x, const Step& y, const Matrix& before,
                          const Matrix& after, const Vector& d_o) {
  const double decay = std::exp(x.g);
  Gradients g;
  // Through o = S^T q.
  g.dq = after * d_o;
  d += outer(x.q, d_o);
  g.norm = d.norm();
  // Through S = P + beta k r^T and r = v - P^T k.
  g.w = d.transpose() * x.k;
  g.write = d * y.r;
  g.erase = decay * (before * g.w);
  g.dk = x.beta * (g.write - g.erase);
  g.dv = x.beta * g.w;
  g.dbeta = g.w.dot(y.r);
  // Through P = exp(g) S, whose gradient is D - k dv^T.
  d = decay * (d - outer(x.k, g.dv));
  g.dg = d.cwiseProduct(before).sum();
  return g;
}

inline double l2norm_divisor(const Vector& x) { return std::sqrt(x.squaredNorm() + 1e-6); }

inline Vector l2norm(const Vector& x) { return x / l2norm_divisor(x); }

inline Vector l2norm_backward(const Vector& x, const Vector& dy) {
  const Vector y = l2norm(x);
  return (dy - y * y.dot(dy)) / l2norm_divisor(x);
}

}  // namespace seamcheck::reference::ops::gdn
