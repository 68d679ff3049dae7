#include "cases/fill.hpp"

#include <algorithm>
#include <cmath>

#include "cases/rules.hpp"
#include "core/text.hpp"

namespace seamcheck {
namespace {

using cases::Random;

// How many packed rows each sequence has in this tensor.
std::vector<int64_t> rows_by_sequence(const Problem& problem, const TensorSpec& spec) {
  const Layout& layout = problem.layout_of(spec);
  if (spec.axis == Axis::shared) return {1};
  std::vector<int64_t> rows = layout.lengths;
  if (spec.axis == Axis::sequence) std::fill(rows.begin(), rows.end(), 1);
  if (spec.axis == Axis::block) {
    const int64_t block_size = problem.integer("block_size");
    for (int64_t& count : rows) count /= block_size;
  }
  if (problem.signature().moves_rows) {
    rows = layout.padded;
    rows.push_back(layout.tail);
  }
  return rows;
}

Tensor make_input(const Case& c, const TensorSpec& spec) {
  const Problem& problem = c.problem;
  const std::vector<int64_t> starts = offsets_of(rows_by_sequence(problem, spec));
  const std::vector<int64_t>& lengths = problem.layout_of(spec).lengths;
  Shape shape = problem.row_shape(spec);
  const int64_t heads = shape.size() > 1 ? shape[0] : 1;
  const int64_t width = element_count(shape) / heads;
  if (spec.axis != Axis::shared) shape.insert(shape.begin(), starts.back());
  Tensor tensor(problem.dtype_of(spec), shape);

  const cases::RowFill fill = cases::rules_of(problem.op).fill(c, spec);
  const Random root(c.seed);
  const Random stream = root.named(spec.name);
  const auto head_bytes = static_cast<std::size_t>(width * size_of(tensor.dtype()));
  const bool repeats_first_row = is_broadcast(c, spec);
  constexpr int64_t kWorthThreads = 1 << 18;
#pragma omp parallel if (tensor.size() > kWorthThreads)
  {
    std::vector<double> values(width);
#pragma omp for schedule(dynamic, 64)
    for (int64_t index = 0; index < starts.back(); ++index) {
      const int64_t source = repeats_first_row ? 0 : index;
      const int64_t sequence =
          std::upper_bound(starts.begin(), starts.end(), source) - starts.begin() - 1;
      const int64_t position = source - starts[sequence];
      for (int64_t head = 0; head < heads; ++head) {
        cases::Row row{.root = root,
                       .own = stream[sequence][position][head],
                       .sequence = sequence,
                       .position = position,
                       .head = head,
                       .real = sequence < std::ssize(lengths) && position < lengths[sequence],
                       .values = values,
                       .bytes = {tensor.data() + (index * heads + head) * head_bytes, head_bytes}};
        fill(row);
        if (!row.is_raw) store(tensor.dtype(), row.bytes.data(), width, values.data());
      }
    }
  }
  return tensor;
}

}  // namespace

std::vector<std::string> fill_names(const std::string& op) {
  std::vector<std::string> names = cases::rules_of(op).fills;
  cases::append(names, cases::rules_of(op).named_fills);
  return names;
}

TensorMap make_inputs(const Case& c) {
  parse_choice("data", c.data, fill_names(c.problem.op));
  check_memory(c.problem);
  TensorMap inputs;
  for (const TensorSpec* spec : c.problem.inputs()) inputs[spec->name] = make_input(c, *spec);
  return inputs;
}

bool is_broadcast(const Case& c, const TensorSpec& input) {
  return c.memory == Memory::broadcast && input.is_gradient() && input.has_tokens();
}

double poison_value(const Case& c, const TensorSpec& input) {
  // Far outside every candidate, so that an id read from padding shows.
  if (input.storage == Storage::index) return c.poison == Poison::zero ? -1 : 1 << 28;
  if (c.poison == Poison::nan) return std::nan("");
  // Large beside any real value, while its square is still finite in fp16.
  return c.poison == Poison::large ? -240 : 0;
}

}  // namespace seamcheck
