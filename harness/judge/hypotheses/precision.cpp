// Tells imprecise from wrong: the outputs pass once the limits allow for one named rounding.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

struct Rounding {
  const char* what;
  const char* convention;
  DType Promises::*dtype;
};

std::vector<Rounding> roundings_of(const Problem& problem) {
  const std::string& op = problem.op;
  const bool attends = op == "attention" || op == "qsa_attention" || op == "qsa";
  std::vector<Rounding> list;
  if (attends || op == "qsa_select")
    list.push_back({"the scores", "score_dtype", &Promises::score_dtype});
  if (op == "gdn") list.push_back({"the state", "state_dtype", &Promises::state_dtype});
  if (problem.sharding.ranks() > 1 && !problem.signature().moves_rows && op != "rope" &&
      op != "loss") {
    list.push_back({"the ranks' partial sums", "accumulate", &Promises::accumulate});
  }
  if (attends || op == "conv1d" || op == "loss")
    list.push_back({"partial sums", "sum_dtype", &Promises::sum_dtype});
  return list;
}

// A rounding leaves no value that is not finite, and does not turn a result into 0.
bool could_be_rounded(const OutputErrors& errors) {
  if (!errors.failed()) return true;
  const bool is_zeroed = errors.worst.got == 0 && !errors.spec->is_gradient() &&
                         errors.spec->comparison != Comparison::selection;
  return std::isfinite(errors.worst.ratio) && !is_zeroed;
}

float median(std::vector<float> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

// A bug in a few rows may fit under the wider limits too. A rounding also shows in the other rows
// whose limits it widens as much.
bool is_spread_out(const OutputErrors& strict, const OutputErrors& wide) {
  constexpr float kLeastShare = 1.0F / 8;
  std::vector<float> wrong;
  std::vector<float> widenings;
  for (std::size_t i = 0; i < strict.ratios.size(); ++i) {
    if (!(strict.ratios[i] > 1)) continue;
    if (std::isnan(wide.ratios[i])) return false;
    wrong.push_back(strict.ratios[i]);
    widenings.push_back(strict.ratios[i] / wide.ratios[i]);
  }
  if (wrong.empty()) return true;
  const float widening = median(widenings);
  std::vector<float> exposed;
  for (std::size_t i = 0; i < strict.ratios.size(); ++i) {
    if (strict.ratios[i] / wide.ratios[i] >= widening) exposed.push_back(strict.ratios[i]);
  }
  return median(exposed) >= kLeastShare * median(wrong);
}

// The rows of a sampled check, without those of dk and dv, which would cost a whole forward pass.
std::optional<reference::Sample> sample_of(const Evidence& evidence) {
  for (const TensorSpec* spec : evidence.observation.problem.outputs()) {
    const auto& rows = evidence.results.at(spec->name).rows;
    if (spec->axis == Axis::query && rows) return reference::Sample{.rows = *rows};
  }
  return std::nullopt;
}

bool explains(const Evidence& evidence, const Rounding& rounding, DType dtype) {
  if (!std::ranges::all_of(evidence.errors, could_be_rounded)) return false;
  Observation declared = evidence.observation;
  if (size_of(declared.promises.*rounding.dtype) == 2) return false;
  declared.promises.*rounding.dtype = dtype;
  const std::vector<OutputErrors> errors =
      measure(declared, evidence.geometry, evaluate(declared, sample_of(evidence)));
  if (std::ranges::any_of(errors, &OutputErrors::failed)) return false;
  // In other outputs only the tail of a rounding's errors may pass the limit, which says little.
  const auto strict = std::ranges::max_element(evidence.errors, {}, [&](const OutputErrors& each) {
    const bool is_measured = std::ranges::count(errors, each.spec, &OutputErrors::spec) > 0;
    return is_measured ? std::ranges::count_if(each.ratios, [](float x) { return x > 1; }) : -1;
  });
  return errors.empty() ||
         is_spread_out(*strict, *std::ranges::find(errors, strict->spec, &OutputErrors::spec));
}

}  // namespace

void add_precision_hypotheses(Hypotheses& list, const Evidence& evidence) {
  const Problem& problem = evidence.observation.problem;
  std::vector<DType> dtypes = {DType::bf16};
  if (problem.dtype == DType::fp16) dtypes.insert(dtypes.begin(), DType::fp16);
  std::vector<Rounding> roundings = roundings_of(problem);
  // Rounded scores would show in lse, so if that is right, the sums are likelier.
  const auto is_right_lse = [](const OutputErrors& errors) {
    return errors.spec->role == Role::log_sum_exp && !errors.failed();
  };
  if (std::ranges::any_of(evidence.errors, is_right_lse)) {
    std::rotate(roundings.begin(), roundings.begin() + 1, roundings.end());
  }
  for (const DType dtype : dtypes) {
    for (const Rounding& rounding : roundings) {
      const bool follows_data = dtype == problem.dtype && rounding.dtype != &Promises::accumulate;
      list.push_back({"precision",
                      fmt::format("precision: holding {} in {} explains the error; if that is "
                                  "meant, declare {}={}",
                                  rounding.what, to_string(dtype), rounding.convention,
                                  follows_data ? "data" : to_string(dtype)),
                      [=, &evidence] { return explains(evidence, rounding, dtype); }, true});
    }
  }
}

}  // namespace seamcheck::judge
