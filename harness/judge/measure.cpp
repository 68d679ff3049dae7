#include "harness/judge/measure.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace seamcheck::judge {
namespace {

using reference::Expected;
using Worst = OutputErrors::Worst;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr float kNotJudged = std::numeric_limits<float>::quiet_NaN();

// Written so that NaN never passes, and a limit of 0 admits only an error of 0.
double ratio_of(double error, double limit) {
  if (error == 0) return 0;
  const double ratio = error / limit;
  return std::isnan(ratio) ? kInfinity : ratio;
}

std::string text_of(const Tensor& tensor, int64_t index) {
  if (tensor.dtype() == DType::int64) return std::to_string(tensor.as<int64_t>()[index]);
  return fmt::format("{}", tensor.get(index));
}

// Judges one copy of one output, a head of a row at a time.
class Comparer {
 public:
  Comparer(const Observation& observation, const Expected& expected, std::size_t copy,
           OutputErrors& errors)
      : spec_(*errors.spec),
        got_(observation.outputs.at(spec_.name)[copy]),
        expected_(expected),
        copy_(copy),
        errors_(errors),
        width_(errors.shape.width),
        factor_(reference::limit_factor(observation.problem, observation.promises, spec_)),
        largest_(largest_value(observation.problem.dtype_of(spec_))),
        values_(errors.shape.row_size()) {}

  // `entry` counts the rows that the reference gave.
  void judge_row(int64_t entry, int64_t packed_row, int64_t row) {
    const int64_t size = errors_.shape.row_size();
    row_ = row;
    load(got_.dtype(), got_.data() + row * size * size_of(got_.dtype()), size, values_.data());
    for (int64_t head = 0; head < errors_.shape.heads; ++head) {
      const int64_t first = head * width_;
      double ratio = 0;
      switch (spec_.comparison) {
        case Comparison::element:
          ratio = by_element(first, entry * size);
          break;
        case Comparison::row_rms:
          ratio = by_rms(first, entry * size);
          break;
        case Comparison::selection:
          ratio = as_selection(packed_row);
          break;
        case Comparison::exact:
          ratio = exactly(entry * size);
          break;
        case Comparison::rank_sum:
          ratio = is_float(got_.dtype()) ? by_element(0, entry) : exactly(entry);
      }
      float& cell = errors_.ratios[row * errors_.shape.heads + head];
      // A ratio just above 1 must stay above it as a float.
      const auto narrowed = static_cast<float>(ratio > 1 ? std::max(ratio, 1.000001) : ratio);
      if (std::isnan(cell) || narrowed > cell) cell = narrowed;
    }
  }

 private:
  void offer(Worst candidate) {
    if (candidate.ratio <= errors_.worst.ratio) return;
    candidate.row = row_;
    candidate.copy = copy_;
    errors_.worst = std::move(candidate);
  }

  // For a value that is not finite, or not expected to be.
  bool special_matches(double got, double expected, double limit) {
    if (got == expected || (std::isnan(got) && std::isnan(expected))) return true;
    if (expected == -kInfinity && got == kInfinity && spec_.padding == -kInfinity) {
      errors_.flipped_infinity = true;
      return true;
    }
    return std::isinf(got) && got * expected > 0 && std::abs(expected) + limit > largest_;
  }

  double by_element(int64_t first, int64_t base) {
    const double* expected = expected_.value.as<double>().data() + base;
    const double* limits = expected_.limit.as<double>().data() + base;
    double worst = -1;
    int64_t worst_at = first;
    for (int64_t i = first; i < first + width_; ++i) {
      const double limit = limits[i] * factor_;
      if (std::isnan(limit) && !std::isnan(expected[i])) continue;  // Left out of a sample.
      if (!(std::abs(expected[i]) <= limit)) errors_.zeros_would_pass = false;
      const double error = std::abs(values_[i] - expected[i]);
      if (error < worst * limit) continue;
      const bool matches = !std::isfinite(error) && special_matches(values_[i], expected[i], limit);
      const double ratio = matches ? 0 : ratio_of(error, limit);
      if (ratio <= worst) continue;
      worst = ratio;
      worst_at = i;
    }
    if (worst < 0) return kNotJudged;
    offer({.ratio = worst,
           .element = worst_at,
           .got = values_[worst_at],
           .expected = expected[worst_at],
           .limit = limits[worst_at] * factor_});
    return worst;
  }

  double by_rms(int64_t first, int64_t base) {
    const int64_t count = got_.shape().back();
    const double* expected = expected_.value.as<double>().data() + base;
    double worst = kNotJudged;
    for (int64_t start = first; start < first + width_; start += count) {
      const double limit = expected_.limit.as<double>()[(base + start) / count] * factor_;
      if (std::isnan(limit) && !std::isnan(expected[start])) continue;
      double error_squares = 0;
      double value_squares = 0;
      for (int64_t i = start; i < start + count; ++i) {
        error_squares += (values_[i] - expected[i]) * (values_[i] - expected[i]);
        value_squares += expected[i] * expected[i];
      }
      if (!(value_squares <= limit * limit * count)) errors_.zeros_would_pass = false;
      const double error = std::sqrt(error_squares / count);
      const double ratio = ratio_of(error, limit);
      worst = std::fmax(worst, ratio);
      if (ratio <= errors_.worst.ratio) continue;
      int64_t at = start;
      for (int64_t i = start; i < start + count && !std::isnan(values_[at]); ++i) {
        if (!(std::abs(values_[i] - expected[i]) <= std::abs(values_[at] - expected[at]))) at = i;
      }
      offer({.ratio = ratio,
             .element = at,
             .got = values_[at],
             .expected = expected[at],
             .limit = limit,
             .detail = ratio > 1 ? fmt::format("got {:.6g}, expected {:.6g}; RMS error {:.3g} over "
                                               "the channels, limit {:.3g}",
                                               values_[at], expected[at], error, limit)
                                 : ""});
    }
    return worst;
  }

  double as_selection(int64_t packed_row) {
    errors_.zeros_would_pass = false;
    const auto ids = got_.as<int32_t>().subspan(row_ * width_, width_);
    reference::SelectionVerdict verdict = expected_.judge_selection(packed_row, ids);
    offer({.ratio = verdict.ratio, .element = -1, .detail = std::move(verdict.reason)});
    return verdict.ratio;
  }

  double exactly(int64_t base) {
    const Tensor& expected = expected_.value;
    const int64_t bytes = size_of(got_.dtype());
    const std::byte* got_row = got_.data() + row_ * width_ * bytes;
    const std::byte* expected_row = expected.data() + base * bytes;
    for (int64_t i = 0; i < width_ && errors_.zeros_would_pass; ++i) {
      errors_.zeros_would_pass = expected.get(base + i) == 0;
    }
    if (std::memcmp(got_row, expected_row, width_ * bytes) == 0) return 0;
    for (int64_t i = 0; i < width_; ++i) {
      if (std::memcmp(got_row + i * bytes, expected_row + i * bytes, bytes) == 0) continue;
      const double wanted = expected.get(base + i);
      // Saving a tensor may change a NaN's payload, and autograd adds zeros of either sign.
      if (std::isnan(wanted) && std::isnan(values_[i])) continue;
      if (spec_.is_gradient() && wanted == 0 && values_[i] == 0) continue;
      if (errors_.worst.ratio < kInfinity) {
        offer(
            {.ratio = kInfinity,
             .element = i,
             .got = values_[i],
             .expected = wanted,
             .detail = fmt::format("got {}, expected {}, limit 0 (exact)",
                                   text_of(got_, row_ * width_ + i), text_of(expected, base + i))});
      }
      return kInfinity;
    }
    return 0;
  }

  const TensorSpec& spec_;
  const Tensor& got_;
  const Expected& expected_;
  std::size_t copy_;
  OutputErrors& errors_;
  int64_t width_;
  double factor_;
  double largest_;
  std::vector<double> values_;
  int64_t row_ = 0;
};

// The reference knows no ranks, so each rank's sum is taken from the rows that it should hold.
Expected rank_sums(const Problem& problem, const Geometry& geometry, const TensorSpec& spec,
                   const Tensor& packed) {
  const TensorSpec& summed = *problem.signature().output(spec.sum_of);
  const int64_t size = element_count(problem.row_shape(summed));
  const bool is_real = is_float(problem.dtype);
  const Shape shape = problem.whole_shape(spec);
  Expected sums{Tensor(is_real ? DType::fp64 : DType::int64, shape), Tensor(DType::fp64, shape)};
  for (int rank = 0; rank < shape[0]; ++rank) {
    const std::vector<int64_t>& rows = geometry.placement(summed).shard_rows(rank);
    long double total = 0;
    double magnitude = 0;
    uint64_t wrapping_total = 0;
    for (const int64_t row : rows) {
      const int64_t first = geometry.origin(summed, row).packed * size;
      for (int64_t i = first; i < first + size; ++i) {
        const double value = packed.get(i);
        total += value;
        magnitude += std::abs(value);
        if (is_real) continue;
        wrapping_total +=
            packed.dtype() == DType::int64 ? packed.as<int64_t>()[i] : static_cast<int64_t>(value);
      }
    }
    if (!is_real) {
      sums.value.as<uint64_t>()[rank] = wrapping_total;
      continue;
    }
    // Additions in the wide type, in any order, and one rounding to the data's type.
    const double additions = std::sqrt(static_cast<double>(rows.size() * size)) + 4;
    sums.value.set(rank, static_cast<double>(total));
    sums.limit.set(rank, additions * unit_roundoff(problem.dtype_of(spec)) * magnitude +
                             unit_roundoff(problem.dtype) * std::abs(static_cast<double>(total)));
  }
  return sums;
}

void list_wrong_rows(OutputErrors& errors) {
  for (int64_t row = 0; row < errors.shape.rows; ++row) {
    const auto begin = errors.ratios.begin() + row * errors.shape.heads;
    const auto end = begin + errors.shape.heads;
    if (std::any_of(begin, end, [](float ratio) { return ratio >= 0; })) ++errors.judged_rows;
    if (std::any_of(begin, end, [](float ratio) { return ratio > 1; })) {
      errors.wrong_rows.push_back(row);
    }
  }
}

}  // namespace

std::vector<OutputErrors> measure(const Observation& observation, const Geometry& geometry,
                                  const reference::Results& results, const RowFilter& filter) {
  const Problem& problem = observation.problem;
  std::vector<OutputErrors> all;
  for (const TensorSpec* spec : problem.outputs()) {
    const auto copies = observation.outputs.find(spec->name);
    if (copies == observation.outputs.end()) continue;
    const Expected expected =
        spec->sum_of.empty() ? results.at(spec->name)
                             : rank_sums(problem, geometry, *spec, results.at(spec->sum_of).value);
    OutputErrors& errors = all.emplace_back(OutputErrors{spec, row_shape_of(problem, *spec)});
    errors.ratios.assign(errors.shape.rows * errors.shape.heads, kNotJudged);
    for (std::size_t copy = 0; copy < copies->second.size(); ++copy) {
      Comparer comparer(observation, expected, copy, errors);
      for (int64_t entry = 0; entry < expected.value.shape()[0]; ++entry) {
        const int64_t packed_row = expected.rows ? (*expected.rows)[entry] : entry;
        const int64_t row = geometry.whole_row(*spec, packed_row);
        if (!filter || filter(*spec, row)) comparer.judge_row(entry, packed_row, row);
      }
    }
    list_wrong_rows(errors);
  }
  return all;
}

reference::Results evaluate(const Observation& observation,
                            const std::optional<reference::Sample>& sample) {
  TensorMap given = observation.inputs;
  for (const auto& [name, copies] : observation.outputs) {
    if (observation.problem.signature().output(name)->feeds_reference) given[name] = copies[0];
  }
  return reference::evaluate(observation.problem, reference::pack(observation.problem, given),
                             sample, observation.promises);
}

}  // namespace seamcheck::judge
