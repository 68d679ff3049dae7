#include <algorithm>
#include <cmath>
#include <set>

#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

// The same tensors as a call of another op, with the options that both have.
Observation as_op(const Observation& observation, const std::string& op) {
  const Signature& signature = signature_of(op);
  Observation restated = observation;
  restated.problem.op = op;
  restated.problem.scheme = Scheme::automatic;
  std::erase_if(restated.problem.parameters,
                [&](const auto& entry) { return signature.parameter(entry.first) == nullptr; });
  std::erase_if(restated.inputs, [&](const auto& entry) { return !signature.input(entry.first); });
  std::erase_if(restated.outputs,
                [&](const auto& entry) { return !signature.output(entry.first); });
  return restated;
}

// Lists, token by token, what each query sees if every block of the pack-wide grid that its
// selection or tail touches is opened. If `bounded`, it still sees nothing before its first
// selected token or after its last, which is how some kernels keep sequences apart.
bool passes_on_pack_wide_grid(const Evidence& evidence, bool bounded) {
  const Problem& problem = evidence.observation.problem;
  const int64_t size = problem.integer("block_size");
  const int64_t topk = problem.integer("topk");
  const int64_t slots = 2 * size * (topk + 1);
  Observation restated = evidence.observation;
  restated.problem.parameters["block_size"] = int64_t{1};
  restated.problem.parameters["topk"] = slots;
  const Tensor& blocks = evidence.observation.inputs.at("blocks");
  if (problem.layout.rows() * slots > memory_limit() / 16) return false;
  Tensor tokens(DType::int32, {problem.layout.rows(), slots});
  tokens.fill(-1);
  const auto& origins = evidence.geometry.placement({}).origins();
  for (int64_t row = 0; row < std::ssize(origins); ++row) {
    if (!origins[row].real) continue;
    const int64_t position = origins[row].position;
    const int64_t start = row - position;
    std::set<int64_t> selected;
    for (int64_t slot = 0; slot < topk; ++slot) {
      const auto first = static_cast<int64_t>(blocks.get(row * topk + slot)) * size;
      for (int64_t p = first; first >= 0 && p < first + size; ++p) selected.insert(p);
    }
    for (int64_t p = (position + 1) / size * size; p <= position; ++p) selected.insert(p);
    if (selected.empty()) continue;
    const int64_t last = bounded ? *selected.rbegin() : position;
    int64_t next = row * slots;
    int64_t p = bounded ? *selected.begin() : 0;
    for (const int64_t token : selected) {
      const int64_t opened = token - (start + token) % size;
      for (p = std::max(p, opened); p < opened + size && p <= last; ++p) {
        tokens.set(next++, static_cast<double>(p));
      }
    }
  }
  restated.inputs["blocks"] = tokens;
  return passes(evidence, restated);
}

// Whether every wrong row lists the block that its position has begun but not completed.
bool picks_incomplete_block(const Evidence& evidence, const OutputErrors& errors) {
  const int64_t size = evidence.observation.problem.integer("block_size");
  const auto ids = evidence.observation.outputs.at("blocks")[0].as<int32_t>();
  return std::ranges::all_of(errors.wrong_rows, [&](int64_t row) {
    const int64_t tokens = evidence.geometry.origin(*errors.spec, row).position + 1;
    const auto listed = ids.subspan(row * errors.shape.width, errors.shape.width);
    return tokens % size != 0 && std::ranges::max(listed) == tokens / size;
  });
}

// What a head adds to a score in place of w max(0, d): `above` times max(0, d), and `below` times
// max(0, -d). The second is a further head, with the opposite query.
struct Slopes {
  double above, below;
};

bool passes_with_slopes(const Evidence& evidence, Slopes (*slopes_of)(double weight)) {
  Observation restated = evidence.observation;
  Problem& problem = restated.problem;
  problem.parameters["hi"] = 2 * problem.integer("hi");
  const int64_t width = problem.integer("di");
  const auto doubled = [&](const std::string& name) -> Tensor& {
    Tensor& tensor = restated.inputs.at(name);
    return tensor = Tensor(tensor.dtype(), problem.whole_shape(*problem.signature().input(name)));
  };
  const TensorMap& given = evidence.observation.inputs;
  Tensor& q = doubled("q");
  Tensor& weights = doubled("weights");
  for (int64_t head = 0; head < weights.size() / 2; ++head) {
    const Slopes slopes = slopes_of(given.at("weights").get(head));
    weights.set(2 * head, slopes.above);
    weights.set(2 * head + 1, slopes.below);
    const Tensor& own = given.at("q");
    for (int64_t i = 0; i < width; ++i) {
      q.set(2 * head * width + i, own.get(head * width + i));
      q.set((2 * head + 1) * width + i, -own.get(head * width + i));
    }
  }
  return passes(evidence, restated);
}

void add_weight_hypotheses(Hypotheses& list, const Evidence& evidence) {
  const auto add = [&](const char* id, const char* cause, Slopes (*slopes_of)(double)) {
    list.push_back({id, cause, [&, slopes_of] { return passes_with_slopes(evidence, slopes_of); }});
  };
  add("weights_unsigned", "the weights' signs are lost", [](double w) {
    return Slopes{std::abs(w), 0};
  });
  add("weights_inside_relu", "the weights multiply q before max(0, q . k), not its result",
      [](double w) {
        return Slopes{std::max(w, 0.0), std::max(-w, 0.0)};
      });
  add("relu_missing", "the scores sum q . k, not max(0, q . k)", [](double w) {
    return Slopes{w, -w};
  });
}

}  // namespace

void add_selection_hypotheses(Hypotheses& list, const Evidence& evidence) {
  const OutputErrors& errors = evidence.errors[0];
  if (errors.spec->name != "blocks" || !errors.failed()) return;
  list.push_back({"incomplete_block", "the query's own, incomplete block is taken for a candidate",
                  [&] { return picks_incomplete_block(evidence, errors); }, true});
  if (evidence.observation.inputs.contains("weights")) add_weight_hypotheses(list, evidence);
}

void add_sparse_attention_hypotheses(Hypotheses& list, const Evidence& evidence) {
  list.push_back({"dense_fallback",
                  "dense causal attention is computed in place of the sparse one: the selection is "
                  "ignored",
                  [&] {
                    Observation restated = as_op(evidence.observation, "attention");
                    restated.problem.set("causal", "1");
                    return passes(evidence, restated);
                  }});
  const Layout& layout = evidence.observation.problem.layout;
  if (layout.format != Format::thd || !evidence.observation.inputs.contains("blocks")) return;
  list.push_back(
      {"pack_wide_grid",
       "one block grid is laid over the whole pack, though it must restart at each sequence", [&] {
         return passes_on_pack_wide_grid(evidence, false) ||
                passes_on_pack_wide_grid(evidence, true);
       }});
}

}  // namespace seamcheck::judge
