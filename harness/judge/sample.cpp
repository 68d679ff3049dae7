#include "harness/judge/sample.hpp"

#include <algorithm>
#include <cmath>

#include "cases/random.hpp"

namespace seamcheck::judge {
namespace {

using Rows = std::vector<int64_t>;

// Packed and ascending.
Rows sample_rows(const Problem& problem, const reference::Placement& placement,
                 const Sampling& sampling) {
  const int64_t count = std::ssize(placement.packed_rows());
  const auto origin = [&](int64_t packed) -> const RowOrigin& {
    return placement.origins()[placement.packed_rows()[packed]];
  };
  // Under striping every token is at a rank's edge, so the first turn stands for all.
  const bool striped = problem.sharding.partition == Partition::striped;
  const auto is_seam = [&](int64_t after) {
    if (after == 0 || after == count || origin(after).position == 0) return true;
    return origin(after).rank != origin(after - 1).rank &&
           (!striped || origin(after).position <= problem.sharding.cp);
  };
  std::vector<int64_t> edges;
  for (int64_t row = 0; row < count; ++row) {
    if (is_seam(row) || is_seam(row + 1)) edges.push_back(row);
  }

  Rows rows;
  const int64_t kept = std::min(std::ssize(edges), sampling.most_edges);
  for (int64_t i = 0; i < kept; ++i) {
    rows.push_back(edges[i * (std::ssize(edges) - 1) / std::max<int64_t>(kept - 1, 1)]);
  }
  // One from each of equal stretches of the remaining rows.
  std::vector<int64_t> rest;
  for (int64_t row = 0; row < count; ++row) {
    if (!std::binary_search(rows.begin(), rows.end(), row)) rest.push_back(row);
  }
  const int64_t stretches = std::min(sampling.others, std::ssize(rest));
  for (int64_t i = 0; i < stretches; ++i) {
    const int64_t begin = i * std::ssize(rest) / stretches;
    const int64_t end = (i + 1) * std::ssize(rest) / stretches;
    rows.push_back(rest[begin + cases::Random(i).below(end - begin)]);
  }
  std::sort(rows.begin(), rows.end());
  return rows;
}

// The packed rows of an output that hold NaN, and then those that hold an infinity.
Rows non_finite_rows(const Observation& observation, const Geometry& geometry,
                     const TensorSpec& spec) {
  const RowShape shape = row_shape_of(observation.problem, spec);
  std::vector<double> values(shape.row_size());
  Rows with_nan;
  Rows with_infinity;
  for (const Tensor& got : observation.outputs.at(spec.name)) {
    const int64_t row_bytes = shape.row_size() * size_of(got.dtype());
    for (int64_t row = 0; row < shape.rows; ++row) {
      const int64_t packed = geometry.origin(spec, row).packed;
      if (packed < 0) continue;
      load(got.dtype(), got.data() + row * row_bytes, shape.row_size(), values.data());
      if (std::ranges::all_of(values, [](double x) { return std::isfinite(x); })) continue;
      const bool has_nan = std::ranges::any_of(values, [](double x) { return std::isnan(x); });
      (has_nan ? with_nan : with_infinity).push_back(packed);
    }
  }
  with_nan.insert(with_nan.end(), with_infinity.begin(), with_infinity.end());
  return with_nan;
}

// Makes the sample give these packed rows of an output, in all their heads.
void include(reference::Sample& sample, const Problem& problem, const Geometry& geometry,
             const TensorSpec& spec, std::span<const int64_t> rows) {
  if (rows.empty()) return;
  sample.key_heads = 0;
  if (spec.axis == Axis::shared) return;
  const Rows starts = offsets_of(problem.layout.lengths);
  Rows& list = spec.axis == Axis::key ? sample.key_rows : sample.rows;
  for (const int64_t row : rows) {
    if (spec.has_tokens()) {
      list.push_back(row);
      continue;
    }
    // A state or a block comes with a token of its own. The states of empty sequences always come.
    const RowOrigin origin = geometry.origin(spec, row);
    if (problem.layout.lengths[origin.sequence] == 0) continue;
    list.push_back(starts[origin.sequence] + std::max<int64_t>(origin.position, 0));
  }
  std::ranges::sort(list);
  list.erase(std::unique(list.begin(), list.end()), list.end());
}

bool passes(const Observation& observation, const Geometry& geometry,
            const reference::Results& results, const RowFilter& filter = {}) {
  return std::ranges::none_of(measure(observation, geometry, results, filter),
                              &OutputErrors::failed);
}

// The gradients of keys and sinks are computed from the call's own forward outputs, so they are
// judged only once the sampled rows of those have passed.
reference::Results evaluate_rows(const Observation& observation, const Geometry& geometry,
                                 const reference::Sample& sample) {
  const Problem& problem = observation.problem;
  reference::Results results =
      evaluate(observation, reference::Sample{sample.rows, sample.key_heads});
  std::vector<std::string> of_keys;
  TensorMap given = observation.inputs;
  for (const auto& [name, copies] : observation.outputs) {
    const TensorSpec& spec = *problem.signature().output(name);
    if (spec.axis == Axis::key || name == "dsinks") of_keys.push_back(name);
    if (!spec.is_gradient()) given[name] = copies[0];
  }
  const auto is_forward = [](const TensorSpec& spec, int64_t /*row*/) {
    return !spec.is_gradient();
  };
  if (of_keys.empty() || !passes(observation, geometry, results, is_forward)) return results;
  const reference::Results keys = reference::evaluate(
      problem, reference::pack(problem, given),
      reference::Sample{{}, sample.key_heads, sample.key_rows}, observation.promises);
  for (const std::string& name : of_keys) results[name] = keys.at(name);
  return results;
}

}  // namespace

reference::Results evaluate_sample(const Observation& observation, const Geometry& geometry,
                                   const Sampling& sampling) {
  const Problem& problem = observation.problem;
  if (problem.signature().moves_rows) return evaluate(observation);
  reference::Sample first{sample_rows(problem, geometry.placement({.axis = Axis::query}), sampling),
                          sampling.key_heads,
                          sample_rows(problem, geometry.placement({.axis = Axis::key}), sampling)};
  // An infinity may be right, so each must be judged. If they are wrong, a few will show it.
  constexpr std::size_t kFew = 64;
  reference::Sample all = first;
  for (const auto& [name, copies] : observation.outputs) {
    const TensorSpec& spec = *problem.signature().output(name);
    const Rows rows = non_finite_rows(observation, geometry, spec);
    include(first, problem, geometry, spec, std::span(rows).first(std::min(rows.size(), kFew)));
    include(all, problem, geometry, spec, rows);
  }
  reference::Results results = evaluate_rows(observation, geometry, first);
  const bool is_all = first.rows == all.rows && first.key_rows == all.key_rows;
  if (is_all || !passes(observation, geometry, results)) return results;
  return evaluate_rows(observation, geometry, all);
}

int64_t sampled_rows(const reference::Results& results) {
  int64_t most = 0;
  for (const auto& [name, expected] : results) {
    if (expected.rows) most = std::max(most, std::ssize(*expected.rows));
  }
  return most;
}

}  // namespace seamcheck::judge
