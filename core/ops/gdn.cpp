#include <fmt/core.h>

#include <cmath>

#include "core/error.hpp"
#include "core/ops/ops.hpp"

namespace seamcheck::ops {
namespace {

void validate_gates(const Problem& problem, const TensorMap& packed) {
  const Tensor& g = packed.at("g");
  const int64_t heads = problem.integer("hv");
  int64_t index = 0;
  for (int64_t sequence = 0; sequence < problem.layout.sequences(); ++sequence) {
    for (int64_t i = 0; i < problem.layout.lengths[sequence] * heads; ++i, ++index) {
      if (g.get(index) <= 0) continue;
      throw InvalidInput(fmt::format(
          "g is {:.6g} at position {} of sequence {}, head {}, but g is the log of the decay and "
          "cannot be positive; if this is the decay itself, store its logarithm",
          g.get(index), i / heads, sequence, i % heads));
    }
  }
}

}  // namespace

Signature gdn() {
  constexpr Comparison rms = Comparison::row_rms;
  const TensorSpec q{.name = "q", .dims = {"hk", "k"}, .comparison = rms};
  const TensorSpec k{.name = "k", .dims = {"hk", "k"}, .comparison = rms};
  const TensorSpec v{.name = "v", .dims = {"hv", "v"}, .comparison = rms, .linear = true};
  const TensorSpec o{.name = "o", .dims = {"hv", "v"}, .comparison = rms};
  const TensorSpec g{
      .name = "g", .dims = {"hv"}, .storage = Storage::wide, .role = Role::log_decay};
  const TensorSpec beta{
      .name = "beta", .dims = {"hv"}, .storage = Storage::wide, .role = Role::write_strength};
  const TensorSpec ht{.name = "ht",
                      .axis = Axis::sequence,
                      .dims = {"hv", "k", "v"},
                      .storage = Storage::wide,
                      .comparison = rms};
  TensorSpec h0 = ht;
  h0.name = "h0";
  h0.optional = h0.linear = true;
  TensorSpec dht = gradient(ht);
  dht.optional = true;

  ParameterSpec value_dim = size("v", 0);
  value_dim.derive = [](const Problem& problem) { return problem.value("k"); };
  ParameterSpec scale = real("scale", 0);
  scale.derive = [](const Problem& problem) { return Value{1 / std::sqrt(problem.real("k"))}; };
  return {.name = "gdn",
          .parameters = {heads("hk", 1), heads("hv", 2), size("k", 64), value_dim, scale,
                         flag("l2norm")},
          .inputs = {q, k, v, g, beta, h0, gradient(o), dht},
          .outputs = {o, ht, gradient(q), gradient(k), gradient(v), gradient(g), gradient(beta),
                      gradient(h0)},
          .schemes = {Scheme::all_to_all, Scheme::state_passing},
          .key_heads = "hk",
          .validate = [](const Problem& problem) { require_head_groups(problem, "hv", "hk"); },
          .validate_values = validate_gates,
          .is_causal = always_causal};
}

}  // namespace seamcheck::ops
