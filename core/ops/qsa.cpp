#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "core/ops/ops.hpp"

namespace seamcheck::ops {
namespace {

ParameterSpec block_size() { return integer("block_size", 4, 1); }
ParameterSpec topk() { return integer("topk", 512, 1); }

// For the steps that do not select: they ignore it, or read it from the shape of `blocks`.
ParameterSpec passive_topk() {
  ParameterSpec spec = topk();
  spec.is_needed = [](const Problem& /*problem*/) { return false; };
  return spec;
}

std::vector<ParameterSpec> norm_and_rotation() {
  return {real("eps", 1e-6), integer("rope_dim", 64, 0), real("rope_theta", 1e7)};
}

TensorSpec norm_weight(std::string name) {
  return {.name = std::move(name), .axis = Axis::shared, .dims = {"di"}, .storage = Storage::wide};
}

TensorSpec k_blocks() { return {.name = "k_blocks", .axis = Axis::block, .dims = {"di"}}; }

TensorSpec blocks() {
  return {.name = "blocks",
          .dims = {"topk"},
          .storage = Storage::index,
          .comparison = Comparison::selection,
          .padding = -1};
}

void validate_norm_and_rotation(const Problem& problem) {
  const int64_t rope_dim = problem.integer("rope_dim");
  if (rope_dim % 2 != 0 || rope_dim > problem.integer("di")) {
    throw InvalidInput(fmt::format("rope_dim={} must be even and at most the {} channels of a key",
                                   rope_dim, problem.integer("di")));
  }
  if (problem.real("rope_theta") <= 0) throw InvalidInput("rope_theta must be positive");
  if (problem.real("eps") < 0) throw InvalidInput("eps must not be negative");
}

void validate_block_ids(const Problem& problem, const TensorMap& packed) {
  const Tensor& given = packed.at("blocks");
  const int64_t tokens_per_block = problem.integer("block_size");
  std::vector<double> ids(problem.integer("topk"));
  const auto slots = static_cast<int64_t>(ids.size());
  int64_t row = 0;
  for (int64_t sequence = 0; sequence < problem.layout.sequences(); ++sequence) {
    for (int64_t position = 0; position < problem.layout.lengths[sequence]; ++position, ++row) {
      load(given.dtype(), given.data() + row * slots * size_of(given.dtype()), slots, ids.data());
      std::sort(ids.begin(), ids.end());
      const int64_t candidates = (position + 1) / tokens_per_block;
      const auto refuse = [&](double id, const std::string& why) {
        throw InvalidInput(fmt::format("blocks: position {} of sequence {} lists block {} {}",
                                       position, sequence, id, why));
      };
      for (const double id : {ids.front(), ids.back()}) {
        if (id >= -1 && id < static_cast<double>(candidates)) continue;
        refuse(id, fmt::format("but has {} complete blocks; ids count blocks from the sequence's "
                               "start, and -1 fills unused slots",
                               candidates));
      }
      const auto twice =
          std::adjacent_find(std::upper_bound(ids.begin(), ids.end(), -1), ids.end());
      if (twice != ids.end()) refuse(*twice, "twice");
    }
  }
}

}  // namespace

Signature qsa_compress() {
  Signature op{.name = "qsa_compress",
               .parameters = {size("di", 128), block_size()},
               .inputs = {{.name = "k", .dims = {"di"}}, norm_weight("weight")},
               .outputs = {k_blocks()},
               .schemes = {Scheme::all_gather},
               .validate = validate_norm_and_rotation};
  for (const ParameterSpec& option : norm_and_rotation()) op.parameters.push_back(option);
  // Frameworks hand the same options to all three steps.
  op.parameters.push_back(passive_topk());
  return op;
}

Signature qsa_select() {
  return {
      .name = "qsa_select",
      .parameters = {heads("hi", 4), size("di", 128), block_size(), topk()},
      .inputs = {{.name = "q", .dims = {"hi", "di"}},
                 k_blocks(),
                 {.name = "weights", .dims = {"hi"}, .storage = Storage::wide, .optional = true}},
      .outputs = {blocks()},
      .is_causal = always_causal};
}

Signature qsa_attention() {
  Signature op = attention_base("qsa_attention");
  op.parameters.insert(op.parameters.end(), {block_size(), passive_topk()});
  op.inputs.insert(op.inputs.end() - 1, blocks());
  add_softcap_and_sinks(op);
  op.schemes = {Scheme::all_gather};
  op.validate_values = validate_block_ids;
  op.is_causal = always_causal;
  return op;
}

Signature qsa() {
  Signature op = attention_base("qsa");
  op.parameters.insert(op.parameters.end(),
                       {heads("hi", 4), size("di", 128), block_size(), topk()});
  for (const ParameterSpec& option : norm_and_rotation()) op.parameters.push_back(option);
  op.inputs.insert(op.inputs.end() - 1, {{.name = "index_q", .dims = {"hi", "di"}},
                                         {.name = "index_k", .dims = {"di"}},
                                         norm_weight("index_q_weight"),
                                         norm_weight("index_k_weight")});
  op.outputs.insert(op.outputs.begin(), blocks())->feeds_reference = true;
  op.schemes = {Scheme::all_gather};
  op.validate = [](const Problem& problem) {
    require_head_groups(problem, "hq", "hkv");
    validate_norm_and_rotation(problem);
  };
  op.is_causal = always_causal;
  return op;
}

}  // namespace seamcheck::ops
