// The right values were computed, and then scaled or lost.
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

bool wrong_values_are_zero(const Evidence& evidence, const OutputErrors& errors) {
  const Tensor& got = evidence.observation.outputs.at(errors.spec->name)[errors.worst.copy];
  for (std::size_t cell = 0; cell < errors.ratios.size(); ++cell) {
    if (!(errors.ratios[cell] > 1)) continue;
    for (int64_t i = 0; i < errors.shape.width; ++i) {
      if (got.get(cell * errors.shape.width + i) != 0) return false;
    }
  }
  return true;
}

// Divides an output by the factor that fits it best, over the ranks that have wrong rows. Returns
// the claim in words, or nothing if a factor is not credible.
std::string undo_factor(const Evidence& evidence, const OutputErrors& errors,
                        Observation& restated) {
  const TensorSpec& spec = *errors.spec;
  const auto result = evidence.results.find(spec.name);
  const Tensor& got = evidence.observation.outputs.at(spec.name)[errors.worst.copy];
  if (result == evidence.results.end() || !is_float(got.dtype())) return "";
  const reference::Expected& expected = result->second;
  std::set<int> ranks;
  for (const int64_t row : errors.wrong_rows)
    ranks.insert(evidence.geometry.origin(spec, row).rank);

  const int64_t size = errors.shape.row_size();
  std::vector<int64_t> rows;
  double cross = 0;
  double squares = 0;
  for (int64_t entry = 0; entry < expected.value.shape()[0]; ++entry) {
    const int64_t row =
        evidence.geometry.whole_row(spec, expected.rows ? (*expected.rows)[entry] : entry);
    if (!ranks.contains(evidence.geometry.origin(spec, row).rank)) continue;
    rows.push_back(row);
    for (int64_t i = 0; i < size; ++i) {
      const double wanted = expected.value.get(entry * size + i);
      if (!std::isfinite(wanted)) continue;
      cross += wanted * got.get(row * size + i);
      squares += wanted * wanted;
    }
  }
  const double factor = cross / squares;
  // A few numbers fit some factor by chance.
  constexpr int64_t kFewestValues = 8;
  if (!std::isnormal(factor) || std::ssize(rows) * size < kFewestValues ||
      2 * errors.wrong_rows.size() < rows.size()) {
    return "";
  }
  for (Tensor& copy : restated.outputs.at(spec.name)) {
    copy = copy.converted(spec.comparison == Comparison::exact ? copy.dtype() : DType::fp64);
    for (const int64_t row : rows) {
      for (int64_t i = row * size; i < (row + 1) * size; ++i) copy.set(i, copy.get(i) / factor);
    }
  }
  const bool everywhere = std::ssize(rows) == errors.judged_rows;
  return fmt::format("{} is {:.3g} times the right value{}", spec.name, factor,
                     everywhere ? "" : fmt::format(" on rank {}", fmt::join(ranks, ", ")));
}

// Whether the ranks' copies of each wrong output add up to the right one.
bool passes_summed(const Evidence& evidence) {
  Observation summed = evidence.observation;
  for (const OutputErrors& errors : evidence.errors) {
    if (!errors.failed()) continue;
    std::vector<Tensor>& copies = summed.outputs.at(errors.spec->name);
    if (copies.size() < 2) return false;
    Tensor sum(errors.spec->comparison == Comparison::exact ? copies[0].dtype() : DType::fp64,
               copies[0].shape());
    for (const Tensor& copy : copies) {
      for (int64_t i = 0; i < sum.size(); ++i) sum.set(i, sum.get(i) + copy.get(i));
    }
    copies = {sum};
  }
  return passes_as_measured(evidence, summed);
}

}  // namespace

void add_value_hypotheses(Hypotheses& list, const Evidence& evidence) {
  std::vector<std::string> names;
  std::vector<std::string> factors;
  bool all_zero = true;
  Observation unscaled = evidence.observation;
  for (const OutputErrors& errors : evidence.errors) {
    if (!errors.failed()) continue;
    names.push_back(errors.spec->name);
    factors.push_back(undo_factor(evidence, errors, unscaled));
    all_zero = all_zero && errors.spec->comparison != Comparison::selection &&
               wrong_values_are_zero(evidence, errors);
  }
  list.push_back({"not_reduced",
                  fmt::format("each rank holds only its own part of {}: the parts add up to the "
                              "right value, but were never summed",
                              fmt::join(names, " and ")),
                  [&evidence] { return passes_summed(evidence); }, true});
  list.push_back(
      {"left_zero",
       fmt::format("wherever {} is wrong it is exactly 0: those values are never computed, "
                   "or are lost",
                   fmt::join(names, " or ")),
       [all_zero] { return all_zero; }, true});
  if (std::ranges::count(factors, "") > 0) return;
  list.push_back({"constant_factor", fmt::format("a constant factor: {}", fmt::join(factors, "; ")),
                  [&evidence, unscaled] { return passes_as_measured(evidence, unscaled); }, true});
}

}  // namespace seamcheck::judge
