// Every gradient against central differences of sum(output * d_output).
#include <gtest/gtest.h>

#include <cmath>

#include "tests/reference/problems.hpp"

namespace seamcheck::reference {
namespace {

double loss(Problem problem, const TensorMap& inputs) {
  const std::vector<const TensorSpec*> specs = problem.inputs();
  problem.gradients = false;
  const Results results = evaluate(problem, inputs);
  double sum = 0;
  for (const TensorSpec* spec : specs) {
    if (!spec->is_gradient()) continue;
    const Tensor& output = results.at(spec->gradient_of).value;
    const Tensor& weights = inputs.at(spec->name);
    for (int64_t i = 0; i < output.size(); ++i) sum += output.get(i) * weights.get(i);
  }
  return sum;
}

// Tries up to `most` elements of each gradient.
void expect_gradients(const Problem& problem, int64_t most) {
  constexpr double kStep = 1e-5;
  TensorMap inputs = random_inputs(problem);
  const Results results = evaluate(problem, inputs);
  int64_t tried = 0;
  for (const TensorSpec* spec : problem.outputs()) {
    if (!spec->is_gradient()) continue;
    Tensor& x = inputs.at(spec->gradient_of);
    for (int64_t i = 0; i < x.size(); i += 1 + x.size() / most, ++tried) {
      const double middle = x.get(i);
      x.set(i, middle + kStep);
      const double above = loss(problem, inputs);
      x.set(i, middle - kStep);
      const double slope = (above - loss(problem, inputs)) / (2 * kStep);
      x.set(i, middle);
      ASSERT_NEAR(results.at(spec->name).value.get(i), slope, 1e-6 * (1 + std::abs(slope)))
          << spec->name << "[" << i << "]";
    }
  }
  EXPECT_GT(tried, 0);
}

TEST(Gradients, MatchFiniteDifferencesInEveryElement) {
  std::vector<std::string> ops = arithmetic_ops();
  ops.insert(ops.end(), {"partition c=2 +gradients", "roll c=2 shift=2 +gradients",
                         "rope h=1 d=7 r=4 channels=last +gradients"});
  for (const std::string reduction : {"sum", "token_mean", "sequence_sum", "sequence_mean"}) {
    ops.push_back("loss shift=-1 +mask +gradients reduction=" + reduction);
  }
  for (const std::string& op : ops) {
    SCOPED_TRACE(op);
    const Problem problem = make_problem(op, {9, 0, 1, 3});
    if (problem.gradients) expect_gradients(problem, 1000);
  }
}

TEST(Gradients, MatchAcrossTheReferencesOwnBlocksAndCheckpoints) {
  for (const std::string& op : arithmetic_ops()) {
    SCOPED_TRACE(op);
    const Problem problem = make_problem(op, {270});
    if (problem.gradients) expect_gradients(problem, 7);
  }
}

TEST(Gradients, MatchThroughTheConvolutionsCache) {
  const std::string layer = "conv1d activation=silu +bias +x0 +xt +dxt +gradients ";
  expect_gradients(make_problem(layer + "c=2 w=4", {9, 0, 1, 3, 2}), 1000);
  // This cache reaches past the reference's first block of tokens.
  expect_gradients(make_problem(layer + "c=1 w=140", {270, 130}), 40);
}

TEST(Gradients, MatchWithKeysOfOtherLengths) {
  for (const std::string align : {"top_left", "bottom_right"}) {
    Problem problem =
        make_problem("attention d=2 causal=1 +gradients align=" + align, {5, 2, 0, 2});
    problem.key_layout = Layout{Format::thd, {3, 6, 2, 0}, {3, 6, 2, 0}};
    expect_gradients(problem, 1000);
  }
}

}  // namespace
}  // namespace seamcheck::reference
