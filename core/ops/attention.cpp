#include <cmath>
#include <limits>

#include "core/ops/ops.hpp"

namespace seamcheck::ops {

Signature attention_base(std::string name) {
  const TensorSpec q{.name = "q", .dims = {"hq", "d"}};
  const TensorSpec k{.name = "k", .axis = Axis::key, .dims = {"hkv", "d"}};
  const TensorSpec v{.name = "v", .axis = Axis::key, .dims = {"hkv", "dv"}, .linear = true};
  const TensorSpec o{.name = "o", .dims = {"hq", "dv"}};
  const TensorSpec lse{.name = "lse",
                       .dims = {"hq"},
                       .storage = Storage::wide,
                       .role = Role::log_sum_exp,
                       .padding = -std::numeric_limits<double>::infinity()};
  ParameterSpec dv = size("dv", 0);
  dv.derive = [](const Problem& problem) { return problem.value("d"); };
  ParameterSpec scale = real("scale", 0);
  scale.derive = [](const Problem& problem) { return Value{1 / std::sqrt(problem.real("d"))}; };
  return {.name = std::move(name),
          .parameters = {heads("hq", 2), heads("hkv", 1), size("d", 64), dv, scale},
          .inputs = {q, k, v, gradient(o)},
          .outputs = {o, lse, gradient(q), gradient(k), gradient(v)},
          .key_heads = "hkv",
          .validate = [](const Problem& problem) { require_head_groups(problem, "hq", "hkv"); }};
}

Signature attention() {
  Signature op = attention_base("attention");
  ParameterSpec align = word("align", {"bottom_right", "top_left"});
  align.is_needed = [](const Problem& problem) { return problem.key_layout.has_value(); };
  op.parameters.insert(op.parameters.end(), {flag("causal"), integer("window_left", -1, -1),
                                             integer("window_right", -1, -1), align});
  op.schemes = {Scheme::ring, Scheme::all_gather, Scheme::all_to_all};
  op.has_key_layout = true;
  op.is_causal = [](const Problem& problem) {
    return !problem.key_layout && (problem.flag("causal") || problem.integer("window_right") == 0);
  };
  return op;
}

}  // namespace seamcheck::ops
