#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <set>

#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

bool passes_with_lse(const Evidence& evidence,
                     const std::function<double(double lse, int64_t head)>& restate) {
  Observation restated = evidence.observation;
  if (!restated.outputs.contains("lse")) return false;
  Tensor& lse = restated.outputs.at("lse")[0];
  lse = lse.converted(DType::fp64).clone();
  const int64_t heads = restated.problem.integer("hq");
  for (int64_t i = 0; i < lse.size(); ++i) lse.set(i, restate(lse.get(i), i % heads));
  return passes_as_measured(evidence, restated);
}

// Weights that leave out the sink are too large by 1 / (1 - its share), as if `do` were.
bool passes_without_sink_in_backward(const Evidence& evidence) {
  Observation restated = evidence.observation;
  if (!restated.problem.gradients || restated.outputs.contains("o")) return false;
  restated.outputs.erase("dsinks");
  const Tensor& sinks = restated.inputs.at("sinks");
  const Tensor& lse = evidence.results.at("lse").value;
  Tensor& d_o = restated.inputs["do"] = restated.inputs.at("do").converted(DType::fp64).clone();
  const std::vector<int64_t>& rows = evidence.geometry.placement({}).packed_rows();
  const int64_t heads = sinks.size();
  const int64_t width = restated.problem.integer("dv");
  for (int64_t i = 0; i < lse.size(); ++i) {
    const double of_keys = -std::expm1(sinks.get(i % heads) - lse.get(i));
    const int64_t first = (rows[i / heads] * heads + i % heads) * width;
    for (int64_t c = first; c < first + width && of_keys > 0; ++c) d_o.set(c, d_o.get(c) / of_keys);
  }
  return passes(evidence, restated);
}

void add_sink_hypotheses(Hypotheses& list, const Evidence& evidence) {
  const Tensor& sinks = evidence.observation.inputs.at("sinks");
  const auto with_sink = [&sinks](double lse, int64_t head) {
    const double top = std::max(lse, sinks.get(head));
    return top + std::log(std::exp(lse - top) + std::exp(sinks.get(head) - top));
  };
  list.push_back({"lse_without_sinks",
                  "lse leaves out the sinks; if that is meant, declare lse_with_sinks=False",
                  [=, &evidence] { return passes_with_lse(evidence, with_sink); }, true});
  list.push_back({"sink_not_in_gradient",
                  "the backward pass normalises its weights without the sink",
                  [&] { return passes_without_sink_in_backward(evidence); }});
  const auto add = [&](const char* id, std::string cause,
                       const std::function<double(double)>& change) {
    list.push_back({id, std::move(cause), [&, change] {
                      Observation restated = evidence.observation;
                      Tensor& changed = restated.inputs["sinks"] =
                          sinks.converted(DType::fp64).clone();
                      for (double& sink : changed.as<double>()) sink = change(sink);
                      return passes(evidence, restated);
                    }});
  };
  const Problem& problem = evidence.observation.problem;
  const Sharding& sharding = problem.sharding;
  for (const int times : std::set{2, sharding.cp, sharding.ranks(), 2 * sharding.cp}) {
    if (times == 1) continue;
    add("sink_repeated",
        fmt::format("the sink is counted {} times, as when each rank or each split of the keys "
                    "adds it before they merge",
                    times),
        [=](double sink) { return sink + std::log(times); });
  }
  add("sink_as_score",
      "the sink is multiplied by the scale, as though it were a product of q and k",
      [scale = problem.real("scale")](double sink) { return scale * sink; });
  if (const double cap = problem.real("softcap"); cap > 0) {
    add("sink_as_score", "the sink is capped, as though it were a key's score",
        [cap](double sink) { return cap * std::tanh(sink / cap); });
  }
}

// Without the cap's slope, a row's dq is scale (E[(do . v) k] - (do . o) E[k]) under its weights.
// The forward pass gives those means if it is handed them as values.
std::vector<double> dq_without_slope(const Evidence& evidence, int64_t row, int64_t head) {
  Problem problem = evidence.observation.problem;
  TensorMap inputs = reference::pack(problem, evidence.observation.inputs);
  const int64_t d = problem.integer("d");
  const int64_t dv = problem.integer("dv");
  const int64_t width = 2 * d + 1;
  const int64_t first = (row * problem.integer("hq") + head) * dv;
  const Tensor& k = inputs.at("k");
  Tensor values(DType::fp64, {k.size() / d, width});
  for (int64_t key = 0; key < k.size() / d; ++key) {
    double dp = 0;
    for (int64_t c = 0; c < dv; ++c)
      dp += inputs.at("do").get(first + c) * inputs.at("v").get(key * dv + c);
    values.set(key * width + 2 * d, dp);
    for (int64_t c = 0; c < d; ++c) {
      values.set(key * width + c, dp * k.get(key * d + c));
      values.set(key * width + d + c, k.get(key * d + c));
    }
  }
  inputs["v"] = values;
  problem.parameters["dv"] = width;
  problem.gradients = false;
  const Tensor means = reference::evaluate(problem, inputs, reference::Sample{{row}}).at("o").value;
  const auto mean = [&](int64_t c) { return means.get(head * width + c); };
  std::vector<double> dq(d);
  for (int64_t c = 0; c < d; ++c)
    dq[c] = problem.real("scale") * (mean(c) - mean(2 * d) * mean(d + c));
  return dq;
}

// On a few of the wrong rows, that must explain nearly all of the error.
bool lacks_softcap_slope(const Evidence& evidence) {
  constexpr double kMostLeft = 0.01;
  const auto wrong = std::ranges::find_if(evidence.errors, &OutputErrors::failed);
  if (wrong->spec->name != "dq") return false;
  const Tensor& got = evidence.observation.outputs.at("dq")[0];
  const int64_t head = wrong->worst.element / wrong->shape.width;
  double before = 0;
  double after = 0;
  for (const int64_t row :
       std::set{wrong->worst.row, wrong->wrong_rows[0], wrong->wrong_rows.back()}) {
    const int64_t packed = evidence.geometry.origin(*wrong->spec, row).packed;
    const std::vector<double> dq = dq_without_slope(evidence, packed, head);
    const auto at = [&](int64_t in_row, int64_t c) {
      return (in_row * wrong->shape.heads + head) * std::ssize(dq) + c;
    };
    for (int64_t c = 0; c < std::ssize(dq); ++c) {
      before +=
          std::pow(got.get(at(row, c)) - evidence.results.at("dq").value.get(at(packed, c)), 2);
      after += std::pow(got.get(at(row, c)) - dq[c], 2);
    }
  }
  return after < kMostLeft * before;
}

}  // namespace

void add_attention_hypotheses(Hypotheses& list, const Evidence& evidence) {
  const Problem& problem = evidence.observation.problem;
  list.push_back({"lse_base_two", "lse is a logarithm in base 2, not a natural one",
                  [&] {
                    return passes_with_lse(evidence, [](double lse, int64_t /*head*/) {
                      return lse * std::numbers::ln2;
                    });
                  },
                  true});
  list.push_back(heads_tiled(evidence, "hq", "hkv"));
  if (problem.extras.contains("sinks")) add_sink_hypotheses(list, evidence);
  if (problem.signature().parameter("softcap") != nullptr && problem.real("softcap") > 0) {
    list.push_back(
        {"cap_before_scale", "the softcap is applied before the scale, and not after it", [&] {
           Observation restated = evidence.observation;
           restated.problem.parameters["softcap"] =
               problem.real("softcap") * std::abs(problem.real("scale"));
           return passes(evidence, restated);
         }});
    list.push_back({"softcap_not_in_gradient",
                    "the backward pass leaves out the softcap's slope, 1 - tanh^2",
                    [&] { return lacks_softcap_slope(evidence); }});
  }
}

}  // namespace seamcheck::judge
