#include "reference/drivers/tensors.hpp"

#include <algorithm>
#include <limits>

namespace seamcheck::reference {

Input::Input(const Request& request, const std::string& name, int64_t heads)
    : tensor_(request.inputs.at(name)), heads_(heads) {
  const Signature& signature = request.problem.signature();
  const TensorSpec* spec = signature.input(name) ? signature.input(name) : signature.output(name);
  width_ = element_count(request.problem.row_shape(*spec)) / heads;
}

Vector Input::vector(int64_t row, int64_t head) const {
  Vector values(width_);
  read(row, {head * width_, (head + 1) * width_}, values.data());
  return values;
}

Array Input::gather(std::span<const int64_t> rows, Range heads) const {
  Array values(std::ssize(rows) * heads.size(), width_);
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    read(rows[i], {heads.begin * width_, heads.end * width_}, values.row(i * heads.size()).data());
  }
  return values;
}

Array Input::block(Range rows, Range columns) const {
  Array values(rows.size(), columns.size());
  for (int64_t i = 0; i < rows.size(); ++i) read(rows.begin + i, columns, values.row(i).data());
  return values;
}

void Input::read(int64_t row, Range columns, double* values) const {
  const int64_t first = row * heads_ * width_ + columns.begin;
  load(tensor_.dtype(), tensor_.data() + first * size_of(tensor_.dtype()), columns.size(), values);
}

Output::Output(const Problem& problem, const std::string& name, const RowSet& rows, int64_t heads,
               const KeyHeads& key_heads)
    : heads_(heads) {
  const TensorSpec& spec = *problem.signature().output(name);
  Shape value_shape = problem.row_shape(spec);
  Shape limit_shape = value_shape;
  if (spec.comparison == Comparison::row_rms) limit_shape.pop_back();
  value_width_ = element_count(value_shape) / heads;
  limit_width_ = element_count(limit_shape) / heads;
  if (spec.axis != Axis::shared) {
    value_shape.insert(value_shape.begin(), rows.size());
    limit_shape.insert(limit_shape.begin(), rows.size());
  }
  expected_ = {Tensor(DType::fp64, value_shape), Tensor(DType::fp64, limit_shape), rows.listed()};

  for (int64_t head = 0; head < heads; ++head) {
    if (std::ranges::binary_search(key_heads.wanted, head / (heads / key_heads.count))) continue;
    for (int64_t slot = 0; slot < rows.size(); ++slot) {
      limit(slot, head).setConstant(std::numeric_limits<double>::quiet_NaN());
    }
  }
}

Eigen::Map<Row> Output::value(int64_t slot, int64_t head) {
  return {expected_.value.as<double>().data() + (slot * heads_ + head) * value_width_,
          value_width_};
}

Eigen::Map<Row> Output::limit(int64_t slot, int64_t head) {
  return {expected_.limit.as<double>().data() + (slot * heads_ + head) * limit_width_,
          limit_width_};
}

Results results_of(const Outputs& outputs) {
  Results results;
  for (const auto& [name, output] : outputs) results[name] = output.expected();
  return results;
}

}  // namespace seamcheck::reference
