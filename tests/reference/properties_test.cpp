// Laws that hold for any lengths. RC_PARAMS="seed=N" tries other cases than ctest's.
#include <gtest/gtest.h>
#include <omp.h>
#include <rapidcheck.h>

#include <algorithm>
#include <cmath>

#include "reference/placement.hpp"
#include "tests/reference/problems.hpp"

namespace seamcheck::reference {
namespace {

// From `least` to `most`, both included.
int64_t any(int64_t least, int64_t most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1));
}

std::vector<int64_t> any_lengths(int64_t longest) {
  std::vector<int64_t> lengths(any(1, 4));
  for (int64_t& length : lengths) length = any(0, 1) == 0 ? any(0, 3) : any(0, longest);
  return lengths;
}

Problem any_problem(int64_t longest) {
  const std::string& op = arithmetic_ops()[any(0, std::ssize(arithmetic_ops()) - 1)];
  return make_problem(op, any_lengths(longest));
}

// Equal but for the order of sums.
bool agree(const Tensor& part, const Tensor& whole) {
  return std::ranges::equal(part.values(), whole.values(), [](double a, double b) {
    return a == b || std::abs(a - b) <= 1e-9 * (1 + std::abs(b));
  });
}

// Where one sequence lies along a tensor's first axis.
Tensor part_of(const Problem& problem, const TensorSpec& spec, const Tensor& tensor, int64_t i) {
  if (spec.axis == Axis::shared) return tensor;
  std::vector<int64_t> entries = problem.layout.lengths;
  for (int64_t& count : entries) {
    if (spec.axis == Axis::sequence) count = 1;
    if (spec.axis == Axis::block) count /= problem.integer("block_size");
  }
  const std::vector<int64_t> offsets = offsets_of(entries);
  return slice(tensor, offsets[i], offsets[i + 1]);
}

TEST(Properties, PartitionThenGatherIsTheIdentity) {
  EXPECT_TRUE(rc::check([] {
    Problem problem = make_problem("partition c=2", {});
    problem.sharding = {static_cast<int>(any(1, 6)), static_cast<int>(any(1, 3)),
                        static_cast<Partition>(any(0, 2))};
    problem.layout =
        padded_layout(static_cast<Format>(any(0, 2)), any_lengths(40), problem.sharding);
    const TensorMap inputs = random_inputs(problem);
    const Placement placement(problem, *problem.signature().output("y"));
    const Tensor y = placement.unpack(evaluate(problem, inputs).at("y").value, 0);
    std::vector<Tensor> shards(problem.sharding.ranks());
    for (int rank = 0; rank < problem.sharding.ranks(); ++rank) {
      shards[rank] = placement.shard(y, rank);
      RC_ASSERT(shards[rank].size() * problem.sharding.ranks() == y.size());
    }
    RC_ASSERT(agree(placement.pack(placement.gather(shards)), inputs.at("x")));
  }));
}

TEST(Properties, PackedEqualsSeparate) {
  EXPECT_TRUE(rc::check([] {
    const Problem problem = any_problem(80);
    const TensorMap inputs = random_inputs(problem);
    const Results packed = evaluate(problem, inputs);
    std::map<std::string, std::vector<double>> sums;
    for (int64_t i = 0; i < problem.layout.sequences(); ++i) {
      Problem alone = problem;
      alone.layout.lengths = alone.layout.padded = {problem.layout.lengths[i]};
      TensorMap own;
      for (const TensorSpec* spec : problem.inputs()) {
        own[spec->name] = part_of(problem, *spec, inputs.at(spec->name), i);
      }
      for (const auto& [name, separate] : evaluate(alone, own)) {
        const TensorSpec& spec = *problem.signature().output(name);
        if (spec.axis != Axis::shared) {
          RC_ASSERT(agree(separate.value, part_of(problem, spec, packed.at(name).value, i)));
          continue;
        }
        sums[name].resize(separate.value.size());
        for (int64_t j = 0; j < separate.value.size(); ++j) sums[name][j] += separate.value.get(j);
      }
    }
    for (const auto& [name, sum] : sums) RC_ASSERT(agree(doubles(sum), packed.at(name).value));
  }));
}

TEST(Properties, QsaEqualsDenseWithinTheBudgetAndNotBeyond) {
  EXPECT_TRUE(rc::check([] {
    const int64_t block_size = any(1, 5);
    const int64_t topk = any(1, 6);
    const int64_t budget = topk * block_size + block_size - 1;
    const std::vector<int64_t> lengths{any(0, 1) == 0 ? any(1, budget) : budget + any(0, 2)};
    Problem sparse = make_problem("qsa d=4 di=4 rope_dim=2 +gradients", lengths);
    sparse.parameters["block_size"] = block_size;
    sparse.parameters["topk"] = topk;
    const TensorMap inputs = random_inputs(sparse, any(0, 1000));
    const Results results = evaluate(sparse, inputs);
    for (const auto& [name, dense] :
         evaluate(make_problem("attention d=4 causal=1 +gradients", lengths), inputs)) {
      RC_ASSERT(agree(results.at(name).value, dense.value) == (lengths[0] <= budget));
    }
  }));
}

TEST(Properties, SampledEqualsWhole) {
  EXPECT_TRUE(rc::check([] {
    const Problem problem = any_problem(400);
    const int64_t tokens = problem.layout.tokens();
    Sample sample{.key_heads = any(0, 2)};
    for (int64_t row = any(0, 5); row < tokens; row += any(1, 120)) sample.rows.push_back(row);
    for (int64_t row = any(0, 5); row < problem.keys().tokens(); row += any(1, 120))
      sample.key_rows.push_back(row);
    const TensorMap inputs = random_inputs(problem);
    const Results whole = evaluate(problem, inputs);
    for (const auto& [name, part] : evaluate(problem, inputs, sample)) {
      const TensorSpec& spec = *problem.signature().output(name);
      RC_ASSERT(part.rows.has_value() == (spec.axis != Axis::shared));
      if (spec.axis == Axis::query) RC_ASSERT(std::ranges::includes(*part.rows, sample.rows));
      if (spec.axis == Axis::key) RC_ASSERT(*part.rows == sample.key_rows);
      for (int64_t slot = 0; slot < part.value.shape()[0]; ++slot) {
        const int64_t row = part.rows ? (*part.rows)[slot] : slot;
        const Tensor limits = slice(part.limit, slot, slot + 1);
        const Tensor whole_limits = slice(whole.at(name).limit, row, row + 1);
        const Tensor values = slice(part.value, slot, slot + 1);
        const Tensor whole_values = slice(whole.at(name).value, row, row + 1);
        // The sinks' gradient comes with the keys', for the same heads.
        RC_ASSERT(name == "dsinks" ||
                  (!std::isnan(limits.get(0)) && !std::isnan(limits.get(limits.size() - 1))));
        const int64_t width = values.size() / limits.size();
        for (int64_t i = 0; i < values.size(); ++i) {
          const double limit = limits.get(i / width);
          if (std::isnan(limit)) continue;
          RC_ASSERT(std::abs(values.get(i) - whole_values.get(i)) <= 0.01 * limit);
          RC_ASSERT(std::abs(limit - whole_limits.get(i / width)) <= 1e-6 * limit + 1e-25);
        }
      }
    }
  }));
}

TEST(Threads, DoNotChangeASingleBit) {
  const int threads = omp_get_max_threads();
  for (const std::string& op : arithmetic_ops()) {
    const Problem problem = make_problem(op, {600, 30});
    const TensorMap inputs = random_inputs(problem);
    omp_set_num_threads(1);
    const Results alone = evaluate(problem, inputs);
    omp_set_num_threads(5);
    for (const auto& [name, shared] : evaluate(problem, inputs)) {
      EXPECT_TRUE(shared.value.values() == alone.at(name).value.values()) << op << ": " << name;
      EXPECT_TRUE(shared.limit.values() == alone.at(name).limit.values()) << op << ": " << name;
    }
  }
  omp_set_num_threads(threads);
}

}  // namespace
}  // namespace seamcheck::reference

// LLVM's OpenMP runtime leaks a little when the number of threads changes.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): LeakSanitizer's hook.
extern "C" const char* __lsan_default_suppressions() { return "leak:libomp"; }
