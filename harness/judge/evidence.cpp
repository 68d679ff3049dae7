#include "harness/judge/evidence.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cases/fill.hpp"
#include "core/error.hpp"
#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

// Whether these options let one token reach another at all, as a convolution of width 1 does not.
bool depends_on_boundaries(const Problem& problem) {
  Case c = parse_case(problem.op + " lens=20,20");
  c.problem.dtype = problem.dtype;
  c.problem.parameters = problem.parameters;
  // Given positions, for one, take the place of the boundaries.
  for (const TensorSpec* spec : problem.inputs()) {
    if (spec->optional && spec->axis != Axis::sequence) c.problem.extras.insert(spec->name);
  }
  const TensorMap inputs = make_inputs(c);
  const reference::Results apart = reference::evaluate(c.problem, inputs);
  c.problem.layout = {.lengths = {40}, .padded = {40}};
  const reference::Results joined = reference::evaluate(c.problem, inputs);
  return std::ranges::any_of(c.problem.outputs(), [&](const TensorSpec* spec) {
    return spec->has_tokens() &&
           apart.at(spec->name).value.values() != joined.at(spec->name).value.values();
  });
}

// A leak is greatest beside the boundary, so a few rows there are compared. Short pairs come first,
// and the first that shows its boundary settles it.
bool would_pass_without_boundaries(const Evidence& passed) {
  constexpr int64_t kRowsBeside = 8;
  const reference::Placement& placement = passed.geometry.placement({});
  const Layout& layout = passed.observation.problem.layout;
  Grouping sequences(layout.sequences());
  for (const int64_t row : placement.packed_rows()) {
    if (placement.origins()[row].real) sequences[placement.origins()[row].sequence].push_back(row);
  }
  std::erase(sequences, std::vector<int64_t>{});
  if (layout.format != Format::thd || sequences.size() < 2) return false;
  std::vector<std::size_t> firsts(sequences.size() - 1);
  std::iota(firsts.begin(), firsts.end(), 0);
  std::ranges::sort(firsts, {},
                    [&](std::size_t i) { return sequences[i].size() + sequences[i + 1].size(); });
  return std::ranges::all_of(firsts, [&](std::size_t i) {
    std::vector<int64_t> pair = sequences[i];
    const int64_t seam = std::ssize(pair);
    pair.insert(pair.end(), sequences[i + 1].begin(), sequences[i + 1].end());
    reference::Sample sample;
    for (int64_t row = std::max<int64_t>(seam - kRowsBeside, 0);
         row < std::min(seam + kRowsBeside, std::ssize(pair)); ++row) {
      sample.rows.push_back(row);
    }
    return is_right_regrouped(passed, {pair}, sample);
  });
}

// Zeros, NaN or one value all over are not activations.
bool padding_looks_like_tokens(const Observation& observation) {
  const Problem& problem = observation.problem;
  const TensorSpec& spec = *problem.inputs().front();
  const Tensor& input = observation.inputs.at(spec.name);
  const int64_t size = element_count(problem.row_shape(spec));
  const reference::Placement placement(problem, spec);
  std::optional<double> seen;
  for (int64_t row = 0; row < std::ssize(placement.origins()); ++row) {
    if (placement.origins()[row].real) continue;
    const double value = input.get(row * size);
    if (!std::isfinite(value)) return false;
    if (seen.value_or(value) != value) return true;
    seen = value;
  }
  return false;
}

}  // namespace

void require_evidence(const Evidence& passed) {
  if (std::ranges::all_of(passed.errors,
                          [](const auto& output) { return output.judged_rows == 0; })) {
    throw InvalidInput("there is nothing to judge: no output has a real row; check the lengths");
  }
  if (std::ranges::all_of(passed.errors, &OutputErrors::zeros_would_pass)) {
    throw InvalidInput(
        "this call proves nothing: outputs of all zeros would pass too; dump one with other "
        "inputs");
  }
  if (would_pass_without_boundaries(passed) && depends_on_boundaries(passed.observation.problem)) {
    throw InvalidInput(
        "this call proves nothing about packing: its outputs are within their limits, but on these "
        "inputs a kernel that ignores the boundaries between sequences would pass too; dump "
        "another call, or run the matrix");
  }
}

void refuse_local_offsets(const Observation& observation) {
  const Problem& problem = observation.problem;
  const Layout& layout = problem.layout;
  // An op that moves rows has its padding judged.
  if (problem.signature().moves_rows || layout.tokens() == 0) return;
  const int64_t cp = problem.sharding.cp;
  const int64_t addressed = layout.rows() - layout.tail;
  const bool tail_is_a_multiple = layout.tail > 0 && layout.tail % addressed == 0;
  bool lengths_are_shares = cp > 1;
  for (int64_t i = 0; i < layout.sequences(); ++i) {
    lengths_are_shares &= layout.lengths[i] * cp <= layout.padded[i];
  }
  // Under bshd and sbhd, one sequence at least would fill its row.
  lengths_are_shares &=
      std::ranges::max(layout.lengths) * cp > std::ranges::max(layout.padded) - 2 * cp;
  const std::vector<int64_t> offsets = offsets_of(layout.padded);
  const bool offsets_are_lengths =
      layout.tail > 0 &&
      layout.rows() == std::accumulate(offsets.begin(), offsets.end(), int64_t{0});
  if (!(tail_is_a_multiple || lengths_are_shares || offsets_are_lengths) ||
      !padding_looks_like_tokens(observation))
    return;
  const int64_t padding = layout.rows() - layout.tokens();
  throw InvalidInput(fmt::format(
      "the offsets leave {0} of the {1} rows unjudged, as padding, yet those hold values like "
      "tokens. {2}. If the rows really are padding, add the root attribute padding_rows={0}",
      padding, layout.rows(),
      offsets_are_lengths && !tail_is_a_multiple
          ? "If cu_seqlens holds lengths, store their running sums"
          : "If the offsets are one rank's, divided by cp, store the global ones"));
}

}  // namespace seamcheck::judge
