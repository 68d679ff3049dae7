// Each op's signature, and the words that they are written in.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/problem.hpp"

namespace seamcheck::ops {

#define SEAMCHECK_OP(name) Signature name();
#include "core/ops/list.def"
#undef SEAMCHECK_OP

using Kind = ParameterSpec::Kind;

inline ParameterSpec size(std::string name, int64_t fallback) {
  return {.name = std::move(name), .kind = Kind::size, .fallback = fallback, .minimum = 1};
}
inline ParameterSpec heads(std::string name, int64_t fallback) {
  ParameterSpec spec = size(std::move(name), fallback);
  spec.counts_heads = true;
  return spec;
}
inline ParameterSpec integer(std::string name, int64_t fallback, int64_t minimum) {
  return {.name = std::move(name), .fallback = fallback, .minimum = minimum};
}
inline ParameterSpec flag(std::string name) {
  return {.name = std::move(name), .kind = Kind::flag, .fallback = int64_t{0}};
}
inline ParameterSpec real(std::string name, double fallback) {
  return {.name = std::move(name), .kind = Kind::real, .fallback = fallback};
}
// The first choice is the default.
inline ParameterSpec word(std::string name, const std::vector<std::string>& choices) {
  return {.name = std::move(name), .kind = Kind::word, .fallback = choices[0], .choices = choices};
}

// The gradient of `of`, named with a leading d.
TensorSpec gradient(TensorSpec of);

inline bool always_causal(const Problem& /*problem*/) { return true; }

// Throws InvalidInput unless the size `divisor` divides the size `dividend`.
void require_head_groups(const Problem& problem, const std::string& dividend,
                         const std::string& divisor);

// The sizes, tensors and rules that dense and sparse attention have in common.
Signature attention_base(std::string name);
// Adds the option `softcap`, and the optional input `sinks` with its gradient.
void add_softcap_and_sinks(Signature& op);

}  // namespace seamcheck::ops
