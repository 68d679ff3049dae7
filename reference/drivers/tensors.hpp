// Between packed tensors of any type and the float64 arrays of the formulas.
#pragma once

#include <map>
#include <span>
#include <string>

#include "reference/arrays.hpp"
#include "reference/drivers/rows.hpp"

namespace seamcheck::reference {

// A packed input whose rows are `heads` vectors each.
class Input {
 public:
  Input(const Request& request, const std::string& name, int64_t heads = 1);

  int64_t width() const { return width_; }
  double scalar(int64_t row, int64_t head) const { return tensor_.get(row * heads_ + head); }
  Vector vector(int64_t row, int64_t head = 0) const;
  // The result has a row for each of `heads` in each of `rows`.
  Array gather(std::span<const int64_t> rows, Range heads) const;
  Array all_heads(int64_t row) const { return gather({&row, 1}, {0, heads_}); }
  Array block(Range rows, Range columns) const;

 private:
  void read(int64_t row, Range columns, double* values) const;

  Tensor tensor_;
  int64_t heads_;
  int64_t width_;
};

// An output whose rows are `heads` vectors each. It starts as zeros, but with NaN as the limit of
// heads whose key head is not wanted. Threads may fill different parts at once.
class Output {
 public:
  Output(const Problem& problem, const std::string& name, const RowSet& rows, int64_t heads = 1,
         const KeyHeads& key_heads = {});

  Eigen::Map<Row> value(int64_t slot, int64_t head = 0);
  Eigen::Map<Row> limit(int64_t slot, int64_t head = 0);
  const Expected& expected() const { return expected_; }

 private:
  Expected expected_;
  int64_t heads_;
  int64_t value_width_;
  int64_t limit_width_;
};

using Outputs = std::map<std::string, Output>;

Results results_of(const Outputs& outputs);

}  // namespace seamcheck::reference
