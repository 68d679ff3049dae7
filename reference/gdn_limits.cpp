// A state's rounding errors are as large as the largest that it has been, since only decay surely
// removes them, or as the writes of one chunk, whose errors add up even where the writes cancel.
// That scale is n for the state and m for its gradient. Each output reads one of them along a
// vector, and gets the errors of that reading.
#include "seamcheck/reference/gdn_limits.hpp"

#include <algorithm>
#include <cmath>

namespace seamcheck::reference {
namespace {

namespace c = limits::gdn;

double square(double x) { return x * x; }

class ErrorScale {
 public:
  ErrorScale(double initial, double floor) : peak_(initial), floor_(floor) {}

  void decay(double g) {
    peak_ *= std::exp(g);
    writes_ *= std::exp(2 * g) * (1 - 1.0 / c::kChunk);
  }
  void write(double size, double new_state) {
    writes_ += square(size);
    peak_ = std::max(peak_, new_state);
  }
  double value() const { return std::max(peak_, c::kWriteShare * std::sqrt(writes_)) + floor_; }

 private:
  double peak_;
  double floor_;
  double writes_ = 0;  // A sum of squares.
};

// How much of a state's entries a reading gets. Errors lie where the state does, so a vector that
// is aligned with the state gets more of them than its length suggests.
double reach(double length, double result, double state) {
  return length + (state > 0 ? result / state : 0);
}

// The relative error that the accumulator's type causes.
double accumulated_unit(const HeadSizes& sizes, const Precision& precision) {
  const auto strength = [&](int64_t t) {
    return t < 0 ? 0 : std::min(-sizes.tokens[t].g, c::kStrongestGate);
  };
  double gate_sum = 0;
  double largest_gate_sum = 0;
  double memory = 0;
  double longest_memory = 0;
  for (int64_t t = 0; t < std::ssize(sizes.tokens); ++t) {
    gate_sum += strength(t) - strength(t - c::kChunk);
    largest_gate_sum = std::max(largest_gate_sum, gate_sum);
    memory = memory * std::exp(sizes.tokens[t].g) + 1;
    longest_memory = std::max(longest_memory, memory);
  }
  return precision.accumulated(sizes.key_dim + sizes.value_dim) +
         precision.w * (c::kGateSum * largest_gate_sum + c::kDecayDrift * longest_memory);
}

// The size of a state entry whose rounding equals what underflow costs: in the entry itself, or in
// a decayed factor that the sizes `a` and `b` multiply.
double underflow_scale(const HeadSizes& sizes, const Precision& precision, double TokenSizes::*a,
                       double TokenSizes::*b) {
  double largest = 0;
  for (const TokenSizes& token : sizes.tokens) largest = std::max({largest, token.*a, token.*b});
  return c::kUnderflows * precision.underflow / precision.u * (1 + largest);
}

StateLimit state_limit(double factor, double scale, double state) {
  return {factor * scale, state > 0 ? factor * scale / state : 0};
}

}  // namespace

HeadLimits gdn_limits(const HeadSizes& sizes, const Precision& precision, bool gradients) {
  const int64_t length = std::ssize(sizes.tokens);
  const double root_k = std::sqrt(static_cast<double>(sizes.key_dim));
  const double root_v = std::sqrt(static_cast<double>(sizes.value_dim));
  const double unit = precision.u + accumulated_unit(sizes, precision);
  HeadLimits result{.tokens = std::vector<TokenLimits>(length)};

  const double n_floor = underflow_scale(sizes, precision, &TokenSizes::v, &TokenSizes::r);
  ErrorScale state(sizes.h0, n_floor);
  std::vector<double> n_before(length);  // Of P.
  std::vector<double> n_after(length);   // Of S.
  for (int64_t t = 0; t < length; ++t) {
    const TokenSizes& x = sizes.tokens[t];
    state.decay(x.g);
    n_before[t] = state.value();
    state.write(std::abs(x.beta) * x.k / root_k * std::max(x.r, x.v), x.state);
    n_after[t] = state.value();
    result.tokens[t].o = c::kOutput * unit * (n_after[t] * reach(x.q, x.o, x.state) + n_floor);
  }
  result.ht = state_limit(c::kOutput * unit, state.value(),
                          length > 0 ? sizes.tokens.back().state : sizes.h0);
  if (!gradients) return result;

  const double factor = c::kGradient * unit;
  const double m_floor = underflow_scale(sizes, precision, &TokenSizes::d_o, &TokenSizes::w);
  ErrorScale gradient(sizes.dht, m_floor);
  // Kernels sum dg from the end of a chunk, out of terms that mostly cancel. Those that a token
  // forms with itself are the same number on both sides; the others have been rounded.
  const double own_unit = precision.accumulated(sizes.key_dim + sizes.value_dim);
  std::vector<double> dg_variance(length);
  for (int64_t t = length - 1; t >= 0; --t) {
    const TokenSizes& x = sizes.tokens[t];
    const double beta = std::abs(x.beta);
    const double m_later = gradient.value();
    gradient.write(std::hypot(x.q * x.d_o, beta * x.k * x.w) / root_k, x.gradient);
    const double m = gradient.value();
    gradient.decay(x.g);

    const double d_o = root_v * x.d_o;
    const double w = m * reach(x.k, x.w, x.gradient);
    const double earlier_state = std::exp(x.g) * (t > 0 ? sizes.tokens[t - 1].state : sizes.h0);
    const double recalled = n_before[t] * reach(x.k, x.recalled, earlier_state);
    const double r = root_v * std::hypot(x.v, x.r, recalled);
    const double erase = n_before[t] * root_v * w + x.erase;

    TokenLimits& limit = result.tokens[t];
    limit.dq = factor * (n_after[t] * reach(d_o, x.dq, x.state) + m_floor);
    limit.dv = factor * (beta * w + m_floor);
    limit.dk = factor * (beta * (m * r + x.write + erase) + m_floor);
    limit.dbeta = factor * (w * r + std::abs(x.dbeta) + m_floor);

    const double with_others = x.q * n_before[t] * d_o + x.k * beta * (m_later * r + erase);
    const double with_itself = x.q * n_after[t] * d_o + x.k * beta * m * r;
    dg_variance[t] = square(unit * with_others) + square(own_unit * with_itself);
    double variance = 0;
    for (int64_t s = t; s < std::min(t + c::kChunk, length); ++s) variance += dg_variance[s];
    limit.dg = factor * (m * n_before[t] * root_k * root_v + std::abs(x.dg) + m_floor) +
               c::kGradient * std::sqrt(variance);
  }
  result.dh0 =
      state_limit(factor, gradient.value(),
                  length > 0 ? std::exp(sizes.tokens[0].g) * sizes.tokens[0].gradient : sizes.dht);
  return result;
}

}  // namespace seamcheck::reference
