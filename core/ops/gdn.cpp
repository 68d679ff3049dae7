#include <fmt/core.h>

#include <cmath>

#include "core/error.hpp"
#include "core/ops/ops.hpp"

namespace seamcheck::ops {
namespace {

void validate_gates(const Problem& problem, const TensorMap& packed) {
  const Tensor& g = packed.at("g");
  const int64_t heads = problem.integer("hv");
  const int64_t size = element_count(problem.row_shape(*problem.signature().input("g")));
  const double floor = problem.real("g_floor") < 0 ? problem.real("g_floor") : -HUGE_VAL;
  int64_t index = 0;
  for (int64_t sequence = 0; sequence < problem.layout.sequences(); ++sequence) {
    for (int64_t i = 0; i < problem.layout.lengths[sequence] * size; ++i, ++index) {
      const double value = g.get(index);
      // The floor may have been rounded to the type of g.
      if (value <= 0 && (value >= floor || value == round_to(g.dtype(), floor))) continue;
      throw InvalidInput(fmt::format(
          "g is {:.6g} at position {} of sequence {}, head {}, but {}", value, i / size, sequence,
          i % size / (size / heads),
          value < 0 ? fmt::format("g_floor is {}", floor)
                    : "g is the log of the decay and cannot be positive; if this is the decay "
                      "itself, store its logarithm"));
    }
  }
}

void validate_options(const Problem& problem) {
  require_head_groups(problem, "hv", "hk");
  if (problem.real("g_floor") > 0) throw InvalidInput("g_floor must be negative, or 0 for none");
}

}  // namespace

Signature gdn() {
  constexpr Comparison rms = Comparison::row_rms;
  const TensorSpec q{.name = "q", .dims = {"hk", "k"}, .comparison = rms};
  const TensorSpec k{.name = "k", .dims = {"hk", "k"}, .comparison = rms};
  const TensorSpec v{.name = "v", .dims = {"hv", "v"}, .comparison = rms, .linear = true};
  const TensorSpec o{.name = "o", .dims = {"hv", "v"}, .comparison = rms};
  const TensorSpec g{.name = "g",
                     .dims = {"hv"},
                     .optional_dim = {.name = "k", .when = "g_per=channel"},
                     .storage = Storage::wide,
                     .role = Role::log_decay};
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
  // A promise about the inputs, which changes no result.
  ParameterSpec floor = real("g_floor", 0);
  floor.is_needed = [](const Problem& /*problem*/) { return false; };
  return {.name = "gdn",
          .parameters = {heads("hk", 1), heads("hv", 2), size("k", 64), value_dim, scale,
                         flag("l2norm"), word("g_per", {"head", "channel"}), floor},
          .inputs = {q, k, v, g, beta, h0, gradient(o), dht},
          .outputs = {o, ht, gradient(q), gradient(k), gradient(v), gradient(g), gradient(beta),
                      gradient(h0)},
          .schemes = {Scheme::all_to_all, Scheme::state_passing},
          .key_heads = "hk",
          .first_state = "h0",
          .last_state = "ht",
          .validate = validate_options,
          .validate_values = validate_gates,
          .is_causal = always_causal};
}

}  // namespace seamcheck::ops
