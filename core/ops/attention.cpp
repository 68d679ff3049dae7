#include <fmt/core.h>

#include <cmath>
#include <limits>

#include "core/error.hpp"
#include "core/ops/ops.hpp"

namespace seamcheck::ops {
namespace {

// A range may reach past either end of its sequence, as the last chunk of a chunked mask does.
void validate_key_ranges(const Problem& problem, const TensorMap& packed) {
  if (!problem.extras.contains("key_range")) return;
  const Tensor& ranges = packed.at("key_range");
  int64_t index = 0;
  for (int64_t sequence = 0; sequence < problem.layout.sequences(); ++sequence) {
    for (int64_t p = 0; p < problem.layout.lengths[sequence]; ++p, index += 2) {
      if (ranges.get(index) <= ranges.get(index + 1)) continue;
      throw InvalidInput(fmt::format(
          "key_range is ({}, {}) at position {} of sequence {}, but a row holds the first key and "
          "then one past the last; equal numbers give an empty row",
          ranges.get(index), ranges.get(index + 1), p, sequence));
    }
  }
}

}  // namespace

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

void add_softcap_and_sinks(Signature& op) {
  const TensorSpec sinks{.name = "sinks",
                         .axis = Axis::shared,
                         .dims = {"hq"},
                         .storage = Storage::wide,
                         .optional = true};
  op.parameters.push_back(real("softcap", 0));
  op.inputs.insert(op.inputs.end() - 1, sinks);
  op.outputs.push_back(gradient(sinks));
  op.validate = [](const Problem& problem) {
    require_head_groups(problem, "hq", "hkv");
    if (problem.real("softcap") < 0) throw InvalidInput("softcap must be positive, or 0 for none");
  };
}

Signature attention() {
  Signature op = attention_base("attention");
  ParameterSpec align = word("align", {"bottom_right", "top_left"});
  align.is_needed = [](const Problem& problem) { return problem.key_layout.has_value(); };
  op.parameters.insert(op.parameters.end(), {flag("causal"), integer("window_left", -1, -1),
                                             integer("window_right", -1, -1), align});
  add_softcap_and_sinks(op);
  op.inputs.insert(
      op.inputs.end() - 1,
      {.name = "key_range", .dims = {"2"}, .storage = Storage::index, .optional = true});
  op.validate_values = validate_key_ranges;
  op.schemes = {Scheme::ring, Scheme::all_gather, Scheme::all_to_all};
  op.has_key_layout = true;
  op.is_causal = [](const Problem& problem) {
    return !problem.key_layout && (problem.flag("causal") || problem.integer("window_right") == 0);
  };
  return op;
}

}  // namespace seamcheck::ops
