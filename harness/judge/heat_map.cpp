#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness/judge/assess.hpp"

namespace seamcheck::judge {
namespace {

constexpr int64_t kMostColumns = 256;
constexpr int64_t kMostLines = 16;
constexpr std::size_t kMostSpans = 256;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

void extend(std::vector<HeatMap::Span>& spans, int64_t row, int64_t label) {
  if (label < 0) return;
  if (!spans.empty() && spans.back().end == row && spans.back().label == label) {
    ++spans.back().end;
  } else {
    spans.push_back({row, row + 1, label});
  }
}

}  // namespace

HeatMap heat_map_of(const Geometry& geometry, const OutputErrors& errors) {
  const TensorSpec& spec = *errors.spec;
  HeatMap map{.tensor = spec.name,
              .rows = errors.shape.rows,
              .heads = errors.shape.heads,
              .rows_per_column = divide_up(errors.shape.rows, kMostColumns),
              .heads_per_line = divide_up(errors.shape.heads, kMostLines)};
  map.columns = divide_up(map.rows, map.rows_per_column);
  map.lines = divide_up(map.heads, map.heads_per_line);
  map.cells.assign(map.lines * map.columns, std::nanf(""));

  // sbhd interleaves its sequences.
  std::vector<int64_t> order(map.rows);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    return geometry.origin(spec, a).sequence < geometry.origin(spec, b).sequence;
  });
  for (int64_t i = 0; i < map.rows; ++i) {
    const RowOrigin origin = geometry.origin(spec, order[i]);
    extend(map.sequences, i, origin.sequence);
    extend(map.padding, i, origin.real ? -1 : origin.sequence);
    extend(map.ranks, i, origin.rank);
    for (int64_t head = 0; head < map.heads; ++head) {
      float& cell = map.cells[head / map.heads_per_line * map.columns + i / map.rows_per_column];
      cell = std::fmax(cell, errors.ratios[order[i] * map.heads + head]);
    }
  }
  for (auto* spans : {&map.sequences, &map.padding, &map.ranks}) {
    if (spans->size() > kMostSpans) *spans = {};
  }
  return map;
}

}  // namespace seamcheck::judge
