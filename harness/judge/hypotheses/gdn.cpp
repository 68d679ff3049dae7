#include <algorithm>

#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

// Reads the memory of each K x V state as V x K.
Tensor untransposed(const TensorSpec& spec, const Tensor& tensor) {
  if (spec.axis != Axis::sequence) return tensor;
  const int64_t k = tensor.shape()[2];
  const int64_t v = tensor.shape()[3];
  std::vector<int64_t> from;
  for (int64_t i = 0; i < k * v; ++i) from.push_back(i % v * k + i / v);
  return take_along(tensor.reshaped({tensor.size() / (k * v), k * v}), 1, from)
      .reshaped(tensor.shape());
}

}  // namespace

void add_gdn_hypotheses(Hypotheses& list, const Evidence& evidence) {
  list.push_back({"state_transposed", "states are laid out as V x K, not K x V", [&] {
                    return passes(evidence, transformed(evidence.observation, untransposed));
                  }});
  list.push_back(heads_tiled(evidence, "hv", "hk"));
  list.push_back({"gate_ignored", "the gate g is ignored: the state never decays", [&] {
                    Observation restated = evidence.observation;
                    Tensor& g = restated.inputs.at("g");
                    // A state in bf16 ignores such gates too, and that is the likelier cause.
                    if (std::ranges::all_of(evidence.geometry.placement({}).pack(g).values(),
                                            [](double x) { return x > -0x1p-14; }))
                      return false;
                    g = Tensor(g.dtype(), g.shape());
                    return passes(evidence, restated);
                  }});
}

}  // namespace seamcheck::judge
