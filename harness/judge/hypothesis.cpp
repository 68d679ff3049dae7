#include "harness/judge/hypothesis.hpp"

#include <algorithm>
#include <cmath>

#include "core/error.hpp"

namespace seamcheck::judge {
namespace {

bool is_clean(const std::vector<OutputErrors>& errors) {
  return std::ranges::none_of(errors, &OutputErrors::failed);
}

// NaN would explain any output that is NaN, so padding that becomes a token is read as 0.
Tensor without_nan(const Tensor& tensor) {
  Tensor finite = tensor.clone();
  for (int64_t i = 0; i < finite.size(); ++i) {
    if (!std::isfinite(finite.get(i))) finite.set(i, 0);
  }
  return finite;
}

bool passes_anew(const Observation& restated, const RowFilter& filter,
                 const std::optional<reference::Sample>& sample = std::nullopt) {
  try {
    validate(restated.problem);
    check_memory(restated.problem);
    validate_values(restated.problem, reference::pack(restated.problem, restated.inputs));
  } catch (const InvalidInput&) {
    return false;
  }
  return is_clean(
      measure(restated, Geometry(restated.problem), evaluate(restated, sample), filter));
}

bool takes_in_wrong_rows(const Evidence& evidence, const Grouping& sequences, bool may_skip_rows) {
  std::vector<bool> taken(evidence.observation.problem.layout.rows());
  for (const std::vector<int64_t>& rows : sequences) {
    for (const int64_t row : rows) taken[row] = true;
  }
  bool any = false;
  for (const OutputErrors& errors : evidence.errors) {
    if (!errors.spec->has_tokens()) continue;
    for (const int64_t row : errors.wrong_rows) {
      if (!taken[row] && !may_skip_rows) return false;
      any = any || taken[row];
    }
  }
  return any;
}

}  // namespace

Tensor take_along(const Tensor& tensor, std::size_t axis, const std::vector<int64_t>& from) {
  Shape shape = tensor.shape();
  const int64_t extent = shape[axis];
  const int64_t outer = element_count({shape.begin(), shape.begin() + axis});
  const int64_t bytes =
      element_count({shape.begin() + axis + 1, shape.end()}) * size_of(tensor.dtype());
  shape[axis] = std::ssize(from);
  Tensor result(tensor.dtype(), shape);
  std::byte* to = result.data();
  for (int64_t i = 0; i < outer; ++i) {
    for (const int64_t index : from) {
      if (index >= 0) std::copy_n(tensor.data() + (i * extent + index) * bytes, bytes, to);
      to += bytes;
    }
  }
  return result;
}

Observation transformed(Observation observation,
                        const std::function<Tensor(const TensorSpec&, const Tensor&)>& change) {
  const Signature& signature = observation.problem.signature();
  for (auto& [name, tensor] : observation.inputs) tensor = change(*signature.input(name), tensor);
  for (auto& [name, copies] : observation.outputs) {
    for (Tensor& tensor : copies) tensor = change(*signature.output(name), tensor);
  }
  return observation;
}

bool passes(const Evidence& evidence, const Observation& restated) {
  const std::vector<const TensorSpec*> kept = restated.problem.outputs();
  for (const OutputErrors& errors : evidence.errors) {
    const auto same = [&](const TensorSpec* spec) { return spec->name == errors.spec->name; };
    if (errors.failed() && std::ranges::none_of(kept, same)) return false;
  }
  return passes_anew(restated, {});
}

bool passes_as_measured(const Evidence& evidence, const Observation& restated) {
  return is_clean(measure(restated, evidence.geometry, evidence.results));
}

bool passes_regrouped(const Evidence& evidence, const Grouping& sequences, bool may_skip_rows) {
  return takes_in_wrong_rows(evidence, sequences, may_skip_rows) &&
         is_right_regrouped(evidence, sequences, std::nullopt);
}

bool is_right_regrouped(const Evidence& evidence, const Grouping& sequences,
                        const std::optional<reference::Sample>& sample) {
  const Problem& problem = evidence.observation.problem;
  const auto has_blocks = [](const TensorSpec* spec) { return spec->axis == Axis::block; };
  if (problem.key_layout || std::ranges::any_of(problem.inputs(), has_blocks)) return false;
  const auto& origins = evidence.geometry.placement({}).origins();

  Layout layout;
  std::vector<int64_t> rows;
  std::vector<int64_t> starts;  // The sequence whose start a new one has, and so its first state.
  std::vector<int64_t> ends;
  for (const std::vector<int64_t>& sequence : sequences) {
    if (sequence.empty()) continue;
    layout.lengths.push_back(std::ssize(sequence));
    rows.insert(rows.end(), sequence.begin(), sequence.end());
    const RowOrigin& first = origins[sequence.front()];
    const RowOrigin& last = origins[sequence.back()];
    starts.push_back(first.real && first.position == 0 ? first.sequence : -1);
    const bool is_end = last.real && last.position + 1 == problem.layout.lengths[last.sequence];
    ends.push_back(is_end ? last.sequence : -1);
  }
  layout.padded = layout.lengths;

  Observation restated =
      transformed(evidence.observation, [&](const TensorSpec& spec, Tensor tensor) {
        if (spec.axis == Axis::sequence)
          return take_along(tensor, 0, spec.is_gradient() ? ends : starts);
        if (!spec.has_tokens()) return tensor;
        Shape shape = problem.row_shape(spec);
        shape.insert(shape.begin(), problem.layout.rows());
        return take_along(tensor.reshaped(shape), 0, rows);
      });
  std::erase_if(restated.outputs, [&](const auto& output) {
    return !problem.signature().output(output.first)->has_tokens();
  });
  if (!problem.signature().moves_rows) {
    for (auto& [name, tensor] : restated.inputs) tensor = without_nan(tensor);
  }
  restated.problem.layout = layout;
  restated.problem.sharding = {};
  restated.problem.ignored_offsets.clear();
  return passes_anew(
      restated,
      [&](const TensorSpec& /*spec*/, int64_t row) { return origins[rows[row]].packed >= 0; },
      sample);
}

Hypothesis heads_tiled(const Evidence& evidence, const std::string& heads,
                       const std::string& key_heads) {
  return {"heads_tiled",
          "heads are tiled: head h reads key head h mod " + key_heads + ", not h / (" + heads +
              " / " + key_heads + ")",
          [=, &evidence] {
            const Problem& problem = evidence.observation.problem;
            const int64_t keys = problem.integer(key_heads);
            const int64_t group = problem.integer(heads) / keys;
            if (keys == 1 || group == 1) return false;
            std::vector<int64_t> from;
            for (int64_t head = 0; head < keys * group; ++head) {
              from.push_back(head % group * keys + head / group);
            }
            return passes(evidence, transformed(evidence.observation, [&](const TensorSpec& spec,
                                                                          const Tensor& tensor) {
                            if (!spec.has_heads || spec.dims[0] != heads) return tensor;
                            return take_along(
                                tensor, tensor.shape().size() - problem.dims_of(spec).size(), from);
                          }));
          }};
}

}  // namespace seamcheck::judge
