// Runs ops/loss.hpp and its limits. A sample saves nothing here, so every row is given.
#include "reference/limits/loss.hpp"

#include "reference/drivers/tensors.hpp"
#include "reference/ops/loss.hpp"

namespace seamcheck::reference {
namespace {

Tensor tensor_of(const Column& values) {
  return {DType::fp64, {values.size()}, {values.begin(), values.end()}};
}

}  // namespace

Results loss(const Request& request) {
  const Problem& problem = request.problem;
  const Precision precision(problem.dtype, request.promises);
  const Sequences sequences(problem.layout.lengths);
  const auto read = [&](const std::string& name) -> Column {
    return Input(request, name).block({0, sequences.total()}, {0, 1});
  };
  const auto part = [&](auto& column, int64_t sequence) {
    return column.segment(sequences[sequence].begin, sequences[sequence].size());
  };
  const int64_t shift = std::clamp(problem.integer("shift"), -kMaxRows, kMaxRows);
  const Column mask =
      problem.extras.contains("mask") ? read("mask") : Column::Ones(sequences.total());

  Column weights(sequences.total());
  Column counts(sequences.count());
  for (int64_t s = 0; s < sequences.count(); ++s) {
    part(weights, s) = ops::loss::counted(part(mask, s), shift);
    counts[s] = part(weights, s).sum();
  }
  const Column of_sequences = ops::loss::weights(counts, problem.word("reduction"));
  for (int64_t s = 0; s < sequences.count(); ++s) part(weights, s) *= of_sequences[s];

  const Column terms = weights * read("x");
  const double limit = limits::loss::of_loss(precision, terms, static_cast<int64_t>(counts.sum()));
  Results results;
  results["loss"] = {Tensor(DType::fp64, {1}, {terms.sum()}), Tensor(DType::fp64, {1}, {limit})};
  results["count"].value = Tensor(DType::int32, {1}, {counts.sum()});
  if (problem.gradients) {
    const Column dx = weights * Input(request, "dloss").scalar(0, 0);
    results["dx"] = {tensor_of(dx), tensor_of(limits::loss::of_gradient(precision, dx))};
  }
  return results;
}

}  // namespace seamcheck::reference
