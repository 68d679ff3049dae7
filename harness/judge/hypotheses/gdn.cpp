#include <algorithm>
#include <numeric>
#include <span>

#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

// Reads the memory of the last two axes, A x B, as B x A.
Tensor untransposed(const Tensor& tensor) {
  const int64_t a = tensor.shape().end()[-2];
  const int64_t b = tensor.shape().back();
  std::vector<int64_t> from;
  for (int64_t i = 0; i < a * b; ++i) from.push_back(i % b * a + i / b);
  return take_along(tensor.reshaped({tensor.size() / (a * b), a * b}), 1, from)
      .reshaped(tensor.shape());
}

// The last two axes change places.
Tensor transposed(const Tensor& tensor) {
  Shape shape = tensor.shape();
  std::swap(shape.end()[-2], shape.back());
  return untransposed(tensor.reshaped(shape));
}

// Whether the call passes with `value` for the input `name`. That input's own gradient depends on
// how the mistake was made, so it is left out, and some other output must have failed.
bool passes_with(const Evidence& evidence, const std::string& name, const Tensor& value) {
  if (std::ranges::none_of(evidence.errors, [&](const OutputErrors& errors) {
        return errors.failed() && errors.spec->gradient_of != name;
      })) {
    return false;
  }
  Observation restated = evidence.observation;
  restated.inputs.at(name) = value;
  restated.outputs.erase("d" + name);
  return passes(evidence, restated);
}

// The same, where `change` gives one value for each vector of `width` entries.
bool passes_with_each(const Evidence& evidence, const std::string& name, int64_t width,
                      const std::function<double(std::span<const double>)>& change) {
  const Tensor& given = evidence.observation.inputs.at(name);
  std::vector<double> values = given.values();
  for (auto at = values.begin(); at != values.end(); at += width) {
    std::fill_n(at, width, change({at, at + width}));
  }
  return passes_with(evidence, name, {given.dtype(), given.shape(), values});
}

// With P = S diag(exp g), each column of the state is a head of its own, with one gate. That
// restates the forward pass alone.
bool passes_with_columns_gated(const Evidence& evidence) {
  const Problem& problem = evidence.observation.problem;
  const int64_t columns = problem.integer("v");
  if (columns != problem.integer("k") || !evidence.observation.outputs.contains("o")) return false;
  Observation forward = evidence.observation;
  forward.problem.gradients = false;
  forward.problem.extras.erase("dht");
  forward.problem.set("g_per", "head");
  forward.problem.parameters["hv"] = problem.integer("hv") * columns;
  forward.problem.parameters["v"] = int64_t{1};
  const Signature& op = problem.signature();
  std::erase_if(forward.inputs, [&](const auto& x) { return op.input(x.first)->is_gradient(); });
  std::erase_if(forward.outputs, [&](const auto& x) { return op.output(x.first)->is_gradient(); });
  const Observation restated = transformed(forward, [&](const TensorSpec& spec, Tensor tensor) {
    if (spec.axis == Axis::sequence) tensor = transposed(tensor);
    if (spec.role == Role::write_strength) {
      tensor = take_along(tensor.reshaped({tensor.size(), 1}), 1, std::vector<int64_t>(columns));
    }
    return tensor.reshaped(forward.problem.whole_shape(spec));
  });
  // The gradients are set aside.
  return passes({evidence.observation, evidence.geometry, evidence.results, {}}, restated);
}

void add_channel_hypotheses(Hypotheses& list, const Evidence& evidence) {
  const int64_t channels = evidence.observation.problem.integer("k");
  list.push_back({"gate_averaged",
                  "g is averaged over a head's channels, which must each decay "
                  "by their own",
                  [&, channels] {
                    return passes_with_each(evidence, "g", channels, [](auto g) {
                      return std::reduce(g.begin(), g.end()) / static_cast<double>(g.size());
                    });
                  }});
  list.push_back({"gate_of_first_channel", "all channels of a head decay by the g of its first",
                  [&, channels] {
                    return passes_with_each(evidence, "g", channels, [](auto g) { return g[0]; });
                  }});
  list.push_back({"gate_transposed", "g is read as [T, K, Hv], not [T, Hv, K]", [&] {
                    const Tensor& g = evidence.observation.inputs.at("g");
                    return passes_with(evidence, "g", untransposed(g));
                  }});
  list.push_back({"gate_on_values",
                  "g decays the state along its value channels, not along its key channels",
                  [&] { return passes_with_columns_gated(evidence); }});
}

}  // namespace

Hypothesis states_transposed(const Evidence& evidence, const std::string& cause) {
  return {"state_transposed", cause, [&] {
            return passes(evidence, transformed(evidence.observation, [](const TensorSpec& spec,
                                                                         const Tensor& tensor) {
                            return spec.axis == Axis::sequence ? untransposed(tensor) : tensor;
                          }));
          }};
}

void add_gdn_hypotheses(Hypotheses& list, const Evidence& evidence) {
  list.push_back(states_transposed(evidence, "states are laid out as V x K, not K x V"));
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
  if (evidence.observation.problem.word("g_per") == "channel")
    add_channel_hypotheses(list, evidence);
  list.push_back({"beta_clamped", "beta is clamped to 1, though it may be up to 2", [&] {
                    return passes_with_each(evidence, "beta", 1,
                                            [](auto beta) { return std::min(beta[0], 1.0); });
                  }});
}

}  // namespace seamcheck::judge
