#include <algorithm>

#include "cases/random.hpp"
#include "harness/judge/assess.hpp"

namespace seamcheck::judge {

reference::Sample sample_rows(const Problem& problem, const Geometry& geometry, int64_t others,
                              int64_t most_edges) {
  const reference::Placement& placement = geometry.placement({.axis = Axis::query});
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

  reference::Sample sample;
  const int64_t kept = std::min(std::ssize(edges), most_edges);
  for (int64_t i = 0; i < kept; ++i) {
    sample.rows.push_back(edges[i * (std::ssize(edges) - 1) / std::max<int64_t>(kept - 1, 1)]);
  }
  // One from each of equal stretches of the remaining rows.
  std::vector<int64_t> rest;
  for (int64_t row = 0; row < count; ++row) {
    if (!std::binary_search(sample.rows.begin(), sample.rows.end(), row)) rest.push_back(row);
  }
  const int64_t stretches = std::min(others, std::ssize(rest));
  for (int64_t i = 0; i < stretches; ++i) {
    const int64_t begin = i * std::ssize(rest) / stretches;
    const int64_t end = (i + 1) * std::ssize(rest) / stretches;
    sample.rows.push_back(rest[begin + cases::Random(i).below(end - begin)]);
  }
  std::sort(sample.rows.begin(), sample.rows.end());
  return sample;
}

}  // namespace seamcheck::judge
