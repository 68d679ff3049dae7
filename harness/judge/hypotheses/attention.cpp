#include <numbers>

#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {

void add_attention_hypotheses(Hypotheses& list, const Evidence& evidence) {
  list.push_back({"lse_base_two", "lse is a logarithm in base 2, not a natural one",
                  [&] {
                    Observation restated = evidence.observation;
                    if (!restated.outputs.contains("lse")) return false;
                    Tensor& lse = restated.outputs.at("lse")[0];
                    lse = lse.converted(DType::fp64);
                    for (double& value : lse.as<double>()) value *= std::numbers::ln2;
                    return passes_as_measured(evidence, restated);
                  },
                  true});
  list.push_back(heads_tiled(evidence, "hq", "hkv"));
}

}  // namespace seamcheck::judge
