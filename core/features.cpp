#include "core/features.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <vector>

#include "core/error.hpp"
#include "core/text.hpp"

namespace seamcheck {
namespace {

using Kind = ParameterSpec::Kind;

std::string member(const Signature& op, const std::string& name) { return op.name + "." + name; }

std::string option_feature(const Signature& op, const ParameterSpec& spec, const Value& value) {
  return member(op, spec.kind == Kind::word ? spec.name + "=" + to_string(value) : spec.name);
}

std::vector<std::string> needed_features(const Problem& problem) {
  const Signature& op = problem.signature();
  std::vector<std::string> needed = {op.name, "format=" + to_string(problem.layout.format),
                                     "dtype=" + to_string(problem.dtype)};
  const auto add_if = [&](bool is_needed, const std::string& feature) {
    if (is_needed) needed.push_back(feature);
  };
  add_if(problem.sharding.cp > 1, "cp");
  add_if(problem.sharding.cp > 1, "partition=" + to_string(problem.sharding.partition));
  add_if(problem.sharding.sp > 1, "sp");
  for (const Layout* layout : {&problem.layout, &problem.keys()}) {
    add_if(layout->padded != layout->lengths, "padding");
    add_if(layout->tail > 0, "tail");
  }
  add_if(problem.gradients, "gradients");
  add_if(problem.key_layout.has_value(), member(op, "key_lengths"));
  for (const std::string& name : problem.extras) needed.push_back(member(op, name));
  for (const ParameterSpec& spec : op.parameters) {
    const Value value = problem.value(spec.name);
    add_if(spec.kind != Kind::size && to_string(value) != to_string(spec.default_for(problem)) &&
               (spec.is_needed == nullptr || spec.is_needed(problem)),
           option_feature(op, spec, value));
  }
  return needed;
}

}  // namespace

std::optional<std::string> missing_feature(const Problem& problem, const Features& known) {
  for (const std::string& feature : needed_features(problem)) {
    if (!known.contains(feature)) return feature;
  }
  return std::nullopt;
}

Features features_of(const Signature& op) {
  Features features = {op.name, "cp", "sp", "padding", "tail"};
  for (const std::string& name : format_names()) features.insert("format=" + name);
  for (const std::string& name : partition_names()) features.insert("partition=" + name);
  for (int dtype = 0; dtype <= static_cast<int>(DType::uint8); ++dtype) {
    features.insert("dtype=" + to_string(static_cast<DType>(dtype)));
  }
  if (op.has_gradients()) features.insert("gradients");
  if (op.has_key_layout) features.insert(member(op, "key_lengths"));
  for (const auto* tensors : {&op.inputs, &op.outputs}) {
    for (const TensorSpec& spec : *tensors) {
      if (spec.optional) features.insert(member(op, spec.name));
    }
  }
  for (const ParameterSpec& spec : op.parameters) {
    if (spec.kind != Kind::size && spec.kind != Kind::word) features.insert(member(op, spec.name));
    for (const std::string& choice : spec.choices) {
      if (Value{choice} != spec.fallback) features.insert(option_feature(op, spec, choice));
    }
  }
  return features;
}

const Features& first_features() {
  static const std::vector<std::string> names = split(R"(
      format=bshd format=sbhd format=thd cp sp padding tail gradients
      partition=zigzag partition=contiguous partition=striped
      dtype=bf16 dtype=fp16 dtype=fp32 dtype=fp64 dtype=int32 dtype=int64 dtype=uint8
      partition
      roll roll.shift roll.fill roll.padding=shift roll.sum
      attention attention.scale attention.causal attention.window_left attention.window_right
      attention.align=top_left attention.key_lengths
      qsa_compress qsa_compress.block_size qsa_compress.topk
      qsa_compress.eps qsa_compress.rope_dim qsa_compress.rope_theta
      qsa_select qsa_select.block_size qsa_select.topk
      qsa_attention qsa_attention.scale qsa_attention.block_size qsa_attention.topk
      qsa qsa.scale qsa.block_size qsa.topk qsa.eps qsa.rope_dim qsa.rope_theta
      gdn gdn.scale gdn.l2norm gdn.h0 gdn.dht
      conv1d conv1d.activation=silu conv1d.bias)",
                                                      " \n");
  static const Features features(names.begin(), names.end());
  return features;
}

void validate(const Features& features) {
  Features all;
  for (const Signature& op : signatures()) all.merge(features_of(op));
  for (const std::string& feature : features) {
    if (all.contains(feature)) continue;
    throw InvalidInput(
        fmt::format("the backend lists '{}', which is no feature of this release. {}", feature,
                    suggestion(feature, {all.begin(), all.end()})));
  }
}

bool knows_parameter(const Features& known, const Signature& op, const ParameterSpec& parameter) {
  const auto knows = [&](const std::string& choice) {
    return known.contains(option_feature(op, parameter, choice));
  };
  return parameter.kind == Kind::size || known.contains(member(op, parameter.name)) ||
         std::ranges::any_of(parameter.choices, knows);
}

}  // namespace seamcheck
