#include "optimized/parallel/passes.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "core/error.hpp"
#include "optimized/parallel/checks.hpp"
#include "optimized/parallel/ops.hpp"
#include "optimized/parallel/redistribute.hpp"

namespace seamcheck::optimized {
namespace {

using namespace parallel;

struct Op {
  std::string_view name;
  void (*forward)(Rank&) = nullptr;
  void (*backward)(Rank&) = nullptr;
  Scheme (*scheme)(const Problem&) = nullptr;
};

constexpr std::array kOps{
    Op{"partition", partition_forward, partition_backward},
    Op{"roll", roll_forward, roll_backward},
    Op{"attention", attention_forward, attention_backward, attention_scheme},
    Op{"qsa_compress", qsa_compress_forward},
    Op{"qsa_select", qsa_select_forward},
    Op{"qsa_attention", qsa_attention_forward, qsa_attention_backward},
    Op{"qsa", qsa_forward, qsa_attention_backward},
    Op{"gdn", gdn_forward, gdn_backward, gdn_scheme},
    Op{"conv1d", conv1d_forward, conv1d_backward},
};

const Op& op_of(const Problem& problem) {
  const auto* op = std::ranges::find(kOps, problem.op, &Op::name);
  if (op == kOps.end()) throw Unsupported(fmt::format("{} has no kernels", problem.op));
  return *op;
}

std::vector<const TensorSpec*> outputs_of(const Problem& problem, Pass pass) {
  std::vector<const TensorSpec*> outputs = problem.outputs();
  std::erase_if(outputs, [pass](const TensorSpec* spec) {
    return spec->is_gradient() != (pass == Pass::backward);
  });
  return outputs;
}

void write_padding(Rank& rank, const std::vector<const TensorSpec*>& outputs) {
  if (rank.problem().signature().moves_rows) return;
  const Context::Scope scope(rank.context());
  std::array<std::optional<Table<RowRun>>, 2> tables;
  for (const TensorSpec* spec : outputs) {
    if (!spec->has_tokens()) continue;
    auto& table = tables[spec->axis == Axis::key && rank.problem().key_layout ? 1 : 0];
    if (!table) table = rank.table(rank.shards(spec->axis).fills(rank.number()));
    const View view = rank.view(spec->name);
    rank.move({.to = view, .runs = *table, .fill_bits = bits_of(view.dtype, spec->padding)});
  }
}

// Kernels take weights and states without gaps, so a dense copy stands in for any other. Returns
// each as the caller's tensor and its copy.
std::vector<Cargo> replace_gapped(Rank& rank, const Call& call,
                                  const std::vector<const TensorSpec*>& specs) {
  std::vector<Cargo> replaced;
  for (const TensorSpec* spec : specs) {
    if (spec->axis != Axis::shared && spec->axis != Axis::sequence) continue;
    const auto given = call.tensors.find(spec->name);
    if (given == call.tensors.end()) continue;
    if (given->second.strides == dense_strides(given->second.shape)) continue;
    replaced.push_back(
        {trailing_view(given->second), trailing_view(rank.replace_with_dense(spec->name))});
  }
  return replaced;
}

void queue_pass(const Kernels& kernels, const Call& call, Pass pass, Context& context) {
  const Op& op = op_of(call.problem);
  if (pass == Pass::backward && (!call.problem.gradients || op.backward == nullptr)) {
    throw InvalidInput(fmt::format(
        "a backward pass needs a problem with gradients, and this {} has none", op.name));
  }
  Rank rank(kernels, call, context);
  const std::vector<const TensorSpec*> outputs = outputs_of(call.problem, pass);
  for (const auto& [given, dense] : replace_gapped(rank, call, call.problem.inputs())) {
    rank.copy(given, dense);
  }
  const std::vector<Cargo> results = replace_gapped(rank, call, outputs);
  write_padding(rank, outputs);
  (pass == Pass::forward ? op.forward : op.backward)(rank);
  for (const auto& [given, dense] : results) rank.copy(dense, given);
}

}  // namespace

void check_call(const Kernels& kernels, const Call& call) {
  validate(call.problem);
  check_tensors(call);
  if (const Op& op = op_of(call.problem); op.scheme != nullptr) op.scheme(call.problem);
  kernels.check_support(call.problem);
}

std::size_t pass_workspace_bytes(const Kernels& kernels, const Call& call, Pass pass) {
  check_call(kernels, call);
  Context sizing;
  queue_pass(kernels, call, pass, sizing);
  return sizing.peak();
}

void run_pass(const Kernels& kernels, const Call& call, Pass pass) {
  check_call(kernels, call);
  check_resources(call);
  Context context(call.workspace, call.workspace_bytes, call.stream);
  queue_pass(kernels, call, pass, context);
}

}  // namespace seamcheck::optimized
