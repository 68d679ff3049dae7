#include "harness/judge/split.hpp"

#include <algorithm>
#include <cstring>

#include "core/error.hpp"
#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

// The tokens from `begins` to `ends` of each sequence, as a case of their own.
struct Piece {
  Piece(const Case& whole, const TensorMap& packed, const Cut& begins, const Cut& ends)
      : c(whole), inputs(packed) {
    Problem& problem = c.problem;
    const std::vector<int64_t> offsets = offsets_of(problem.layout.lengths);
    std::vector<int64_t> lengths;
    for (std::size_t i = 0; i < begins.size(); ++i) {
      lengths.push_back(ends[i] - begins[i]);
      for (int64_t p = begins[i]; p < ends[i]; ++p) rows.push_back(offsets[i] + p);
    }
    problem.layout = padded_layout(problem.layout.format, lengths, problem.sharding);
    problem.ignored_offsets.clear();
    for (const TensorSpec* spec : problem.inputs()) {
      if (spec->has_tokens()) inputs[spec->name] = take_along(packed.at(spec->name), 0, rows);
    }
  }

  void give(const TensorSpec& input, const Tensor& value) {
    c.problem.extras.insert(input.name);
    inputs[input.name] = value;
  }

  bool run(const CallBackend& call) {
    validate(c.problem);
    result = call(c, inputs);
    return result.has_value();
  }

  bool has(const TensorSpec& output) const { return result->outputs.contains(output.name); }
  const std::vector<Tensor>& copies(const TensorSpec& output) const {
    return result->outputs.at(output.name);
  }

  // Into the packed tensor of the whole.
  void copy_rows(const TensorSpec& output, Tensor& whole) const {
    const Tensor own = reference::Placement(c.problem, output).pack(copies(output)[0]);
    const int64_t bytes = element_count(c.problem.row_shape(output)) * size_of(own.dtype());
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      std::memcpy(whole.data() + rows[i] * bytes, own.data() + i * bytes, bytes);
    }
  }

  Case c;
  TensorMap inputs;
  std::vector<int64_t> rows;  // In the packed tensors of the whole.
  std::optional<Observation> result;
};

std::vector<Tensor> joined(const Problem& problem, const TensorSpec& output, const Piece& first,
                           const Piece& second) {
  if (output.axis == Axis::sequence) return (output.is_gradient() ? first : second).copies(output);
  if (output.has_tokens()) {
    Tensor packed(problem.dtype_of(output), reference::packed_shape(problem, output));
    first.copy_rows(output, packed);
    second.copy_rows(output, packed);
    return {reference::Placement(problem, output).unpack(packed, output.padding)};
  }
  std::vector<Tensor> sums;  // Of a weight's gradient.
  for (const Tensor& part : first.copies(output)) {
    const Tensor& other = second.copies(output).at(sums.size());
    Tensor& sum = sums.emplace_back(part.clone());
    for (int64_t i = 0; i < sum.size(); ++i) sum.set(i, part.get(i) + other.get(i));
  }
  return sums;
}

}  // namespace

std::vector<Cut> cuts_of(const Problem& problem) {
  if (problem.signature().last_state.empty()) return {};
  std::vector<Cut> cuts;
  for (const int64_t place : {-1, -2, 1, 2, 63, 64, 65}) {
    Cut cut;
    for (const int64_t length : problem.layout.lengths) {
      // Each call gets a token, if there are two.
      const int64_t wanted = std::min(place < 0 ? length + place : place, length - 1);
      cut.push_back(std::min(std::max<int64_t>(wanted, 1), length));
    }
    if (std::ranges::count(cuts, cut) == 0) cuts.push_back(cut);
  }
  return cuts;
}

std::optional<Observation> call_in_two(const Case& c, Observation whole, const Cut& cut,
                                       const CallBackend& call) {
  const Signature& op = c.problem.signature();
  const TensorSpec& final_state = *op.output(op.last_state);
  const TensorSpec& final_gradient = *op.input("d" + op.last_state);
  const TensorSpec& initial_gradient = *op.output("d" + op.first_state);
  const TensorMap packed = reference::pack(c.problem, whole.inputs);
  Piece first(c, packed, Cut(cut.size()), cut);
  Piece second(c, packed, cut, c.problem.layout.lengths);

  first.c.problem.gradients = false;
  first.c.problem.extras.erase(final_gradient.name);
  if (final_state.optional) first.c.problem.extras.insert(final_state.name);
  if (!first.run(call)) return std::nullopt;
  if (!first.has(final_state)) throw InvalidInput("the backend gives no " + final_state.name);

  second.give(*op.input(op.first_state), first.copies(final_state)[0]);
  if (!second.run(call)) return std::nullopt;

  if (second.has(initial_gradient)) {
    first.c.problem.gradients = true;
    first.give(final_gradient, second.copies(initial_gradient)[0]);
    if (!first.run(call)) return std::nullopt;
  }

  whole.outputs.clear();
  for (const TensorSpec* output : c.problem.outputs()) {
    if (!first.has(*output) || !second.has(*output)) continue;
    whole.outputs[output->name] = joined(c.problem, *output, first, second);
  }
  return whole;
}

}  // namespace seamcheck::judge
