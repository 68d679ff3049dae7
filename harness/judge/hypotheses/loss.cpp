// The tokens that count were right, but each rank went by its own share of them.
#include <algorithm>
#include <array>
#include <cmath>

#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

// For each packed token, its weight in the loss if the mask let only this rank's tokens count.
// The weights are the gradient for a dloss of 1.
std::vector<double> weights_of(const Evidence& evidence, int rank) {
  Problem problem = evidence.observation.problem;
  problem.gradients = true;
  TensorMap inputs = reference::pack(problem, evidence.observation.inputs);
  inputs["dloss"] = Tensor(DType::fp64, {1}, {1});
  const auto weights = [&] { return reference::evaluate(problem, inputs).at("dx").value; };
  Tensor mask = weights();
  const reference::Placement& placement = evidence.geometry.placement({});
  for (int64_t i = 0; i < mask.size(); ++i) {
    if (placement.origins()[placement.packed_rows()[i]].rank != rank) mask.set(i, 0);
  }
  inputs["mask"] = mask;
  problem.extras.insert("mask");
  problem.parameters.erase("shift");
  return weights().values();
}

// Whether each output that failed is what these weights give.
bool passes_weighted(const Evidence& evidence, const std::vector<double>& weights) {
  const Observation& observation = evidence.observation;
  const TensorMap inputs = reference::pack(observation.problem, observation.inputs);
  reference::Results results = evidence.results;
  double loss = 0;
  for (int64_t i = 0; i < std::ssize(weights); ++i) loss += weights[i] * inputs.at("x").get(i);
  results.at("loss").value = Tensor(DType::fp64, {1}, {loss});
  if (observation.problem.gradients) {
    reference::Expected& dx = results.at("dx");
    const Tensor meant = dx.value;
    dx = {meant.clone(), dx.limit.clone()};
    for (int64_t i = 0; i < meant.size(); ++i) {
      if (meant.get(i) == 0) continue;
      dx.value.set(i, weights[i] * inputs.at("dloss").get(0));
      dx.limit.set(i, dx.limit.get(i) * std::max(dx.value.get(i) / meant.get(i), 1.0));
    }
  }
  return passes_as_measured({observation, evidence.geometry, results, evidence.errors},
                            observation);
}

bool has_nan(const Evidence& evidence) {
  return std::ranges::any_of(
      evidence.errors, [](const OutputErrors& errors) { return std::isnan(errors.worst.got); });
}

bool is_all_zero(const std::vector<double>& weights) {
  return std::ranges::count(weights, 0) == std::ssize(weights);
}

}  // namespace

void add_loss_hypotheses(Hypotheses& list, const Evidence& evidence) {
  const Problem& problem = evidence.observation.problem;
  const int ranks = problem.sharding.ranks();
  const auto divides_by_zero = [&evidence, ranks] {
    const Observation& observation = evidence.observation;
    // NaN in padding would explain it too.
    const auto x = observation.inputs.at("x").values();
    if (!has_nan(evidence) || std::ranges::any_of(x, [](double v) { return std::isnan(v); })) {
      return false;
    }
    for (int rank = 0; rank < ranks; ++rank) {
      if (is_all_zero(weights_of(evidence, rank))) return true;
    }
    return false;
  };
  list.push_back({"nothing_counted",
                  "a rank on which no token counts divides 0 by 0; add up the ranks' counts first, "
                  "and give 0 if there are none",
                  divides_by_zero});
  if (ranks == 1 || problem.word("reduction") == "sum") return;
  const auto is_mean_of_means = [&evidence, ranks] {
    std::vector<double> sum(evidence.observation.problem.layout.tokens());
    int busy = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const std::vector<double> own = weights_of(evidence, rank);
      busy += is_all_zero(own) ? 0 : 1;
      std::ranges::transform(sum, own, sum.begin(), std::plus());
    }
    // A rank with nothing to count may or may not take part in the mean.
    return std::ranges::any_of(std::array{ranks, std::max(busy, 1)}, [&](int divisor) {
      std::vector<double> weights = sum;
      for (double& weight : weights) weight /= divisor;
      return passes_weighted(evidence, weights);
    });
  };
  list.push_back({"mean_of_means",
                  "the loss is a mean of the ranks' means: each divides by its own count, so the "
                  "tokens of a rank with few weigh more",
                  is_mean_of_means});
}

}  // namespace seamcheck::judge
