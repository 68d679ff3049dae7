#include "reference/rows.hpp"

#include <algorithm>
#include <atomic>
#include <exception>
#include <limits>
#include <utility>

namespace seamcheck::reference {

RowSet::RowSet(std::vector<int64_t> rows) {
  std::sort(rows.begin(), rows.end());
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  size_ = std::ssize(rows);
  listed_ = std::move(rows);
}

Range RowSet::slots(Range rows) const {
  if (!listed_) return rows;
  const auto before = [&](int64_t row) {
    return std::lower_bound(listed_->begin(), listed_->end(), row) - listed_->begin();
  };
  return {before(rows.begin), before(rows.end)};
}

std::optional<int64_t> RowSet::slot(int64_t row) const {
  const Range found = slots({row, row + 1});
  return found.size() > 0 ? std::optional(found.begin) : std::nullopt;
}

RowSet wanted_rows(const Request& request) {
  return request.sample ? RowSet(request.sample->rows) : RowSet(request.problem.layout.tokens());
}

int64_t Sequences::owner(int64_t row) const {
  return std::upper_bound(offsets_.begin(), offsets_.end(), row) - offsets_.begin() - 1;
}

KeyHeads::KeyHeads(const Request& request, const std::string& name)
    : count(request.problem.integer(name)) {
  const int64_t enough = request.sample ? request.sample->key_heads : 0;
  const int64_t taken = enough > 0 ? std::min(count, std::max<int64_t>(enough, 2)) : count;
  for (int64_t i = 1; i < taken; ++i) wanted.push_back(i * (count - 1) / (taken - 1));
}

Input::Input(const Request& request, const std::string& name, int64_t heads)
    : tensor_(request.inputs.at(name)), heads_(heads) {
  const Signature& signature = request.problem.signature();
  const TensorSpec* spec = signature.input(name) ? signature.input(name) : signature.output(name);
  width_ = element_count(request.problem.row_shape(*spec)) / heads;
}

void Input::read(int64_t row, int64_t head, double* values) const {
  read(row, head, {0, width_}, values);
}

void Input::read(int64_t row, int64_t head, Range elements, double* values) const {
  const int64_t first = (row * heads_ + head) * width_ + elements.begin;
  load(tensor_.dtype(), tensor_.data() + first * size_of(tensor_.dtype()), elements.size(), values);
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
      std::ranges::fill(limit(slot, head), std::numeric_limits<double>::quiet_NaN());
    }
  }
}

std::span<double> Output::value(int64_t slot, int64_t head) {
  return expected_.value.as<double>().subspan((slot * heads_ + head) * value_width_, value_width_);
}

std::span<double> Output::limit(int64_t slot, int64_t head) {
  return expected_.limit.as<double>().subspan((slot * heads_ + head) * limit_width_, limit_width_);
}

Results results_of(const std::map<std::string, Output>& outputs) {
  Results results;
  for (const auto& [name, output] : outputs) results[name] = output.expected();
  return results;
}

void run_tasks(int64_t count, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> next = 0;
  std::exception_ptr failure;
#pragma omp parallel if (count > 1)
  for (int64_t index = next++; index < count; index = next++) {
    try {
      task(index);
    } catch (...) {
#pragma omp critical(seamcheck_reference_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace seamcheck::reference
