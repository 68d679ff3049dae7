#include "bench/work.hpp"

#include <algorithm>

namespace seamcheck::bench {
namespace {

// Sums `count(sequence, position)` over the real queries.
template <class Count>
double over_queries(const Problem& problem, const Count& count) {
  int64_t total = 0;
  for (int64_t sequence = 0; sequence < problem.layout.sequences(); ++sequence) {
    for (int64_t position = 0; position < problem.layout.lengths[sequence]; ++position) {
      total += count(sequence, position);
    }
  }
  return static_cast<double>(total);
}

double dense_pairs(const Problem& problem) {
  const auto reach = [&](const char* name) {
    return problem.integer(name) < 0 ? 2 * kMaxRows : std::min(problem.integer(name), 2 * kMaxRows);
  };
  const int64_t left = reach("window_left");
  const int64_t right = problem.flag("causal") ? 0 : reach("window_right");
  const bool bottom_right = problem.word("align") == "bottom_right";
  return over_queries(problem, [&](int64_t sequence, int64_t position) {
    const int64_t keys = problem.keys().lengths[sequence];
    const int64_t centre = position + (bottom_right ? keys - problem.layout.lengths[sequence] : 0);
    return std::clamp<int64_t>(centre + right + 1, 0, keys) -
           std::clamp<int64_t>(centre - left, 0, keys);
  });
}

double sparse_pairs(const Problem& problem) {
  const int64_t block = problem.integer("block_size");
  const int64_t topk = problem.integer("topk");
  return over_queries(problem, [&](int64_t /*sequence*/, int64_t position) {
    return std::min(topk, (position + 1) / block) * block + (position + 1) % block;
  });
}

// Two products forward and five backward, as FlashAttention counts them.
double attention_flops(const Problem& problem, double pairs, bool backward) {
  const double d = problem.real("d");
  const double dv = problem.real("dv");
  return 2 * pairs * problem.real("hq") * (backward ? 3 * d + 2 * dv : d + dv);
}

double selection_flops(const Problem& problem) {
  const int64_t block = problem.integer("block_size");
  const double pairs = over_queries(
      problem, [&](int64_t /*sequence*/, int64_t position) { return (position + 1) / block; });
  return 2 * pairs * problem.real("hi") * problem.real("di");
}

double flops_of(const Problem& problem, bool backward) {
  const std::string& op = problem.op;
  if (op == "attention") return attention_flops(problem, dense_pairs(problem), backward);
  if (op == "qsa_select") return selection_flops(problem);
  if (op == "qsa_attention" || op == "qsa") {
    return attention_flops(problem, sparse_pairs(problem), backward) +
           (op == "qsa" && !backward ? selection_flops(problem) : 0);
  }
  const auto steps = static_cast<double>(problem.layout.tokens() * (backward ? 2 : 1));
  // The recurrence reads the state with k and with q, and adds one outer product.
  if (op == "gdn") return steps * 6 * problem.real("hv") * problem.real("k") * problem.real("v");
  return op == "conv1d" ? steps * 2 * problem.real("c") * problem.real("w") : 0;
}

double bytes_of(const Problem& problem, bool backward) {
  double total = 0;
  const auto count = [&](const TensorSpec& spec, int copies) {
    total += static_cast<double>(element_count(problem.whole_shape(spec)) *
                                 size_of(problem.dtype_of(spec)) * copies);
  };
  // The gradient of a linear op does not depend on `x`.
  const bool is_linear =
      problem.signature().moves_rows || problem.op == "rope" || problem.op == "loss";
  // The adjoint of `partition` gives every rank the whole, so each must read every shard.
  const int readers = backward && problem.op == "partition" ? problem.sharding.ranks() : 1;
  for (const TensorSpec* spec : problem.inputs()) {
    const bool reread = backward && !(is_linear && spec->name == "x");
    if (spec->is_gradient() == backward || reread) count(*spec, readers);
  }
  const bool rereads_outputs = backward && problem.signature().output("lse") != nullptr;
  for (const TensorSpec* spec : problem.outputs()) {
    const int copies = spec->is_sharded() ? 1 : problem.sharding.ranks();
    if (spec->is_gradient() == backward || rereads_outputs) count(*spec, copies);
  }
  return total;
}

}  // namespace

Work work_of(const Problem& problem, Direction direction) {
  Work work;
  for (const bool backward : {false, true}) {
    if (direction == (backward ? Direction::forward : Direction::backward)) continue;
    work.flops += flops_of(problem, backward);
    work.bytes += bytes_of(problem, backward);
  }
  return work;
}

}  // namespace seamcheck::bench
