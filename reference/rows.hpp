// What the references share besides arithmetic: which rows and heads are wanted, reading them from
// a packed input of any type, and collecting them in an output.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "reference/ops.hpp"

namespace seamcheck::reference {

// From `begin` up to, but not including, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

// Some or all entries of a packed tensor's first axis. An entry's slot is its place among them.
class RowSet {
 public:
  explicit RowSet(int64_t total) : size_(total) {}
  explicit RowSet(std::vector<int64_t> rows);  // In any order; repeats count once.

  int64_t size() const { return size_; }
  int64_t row(int64_t slot) const { return listed_ ? (*listed_)[slot] : slot; }
  Range slots(Range rows) const;
  std::optional<int64_t> slot(int64_t row) const;
  const std::optional<std::vector<int64_t>>& listed() const { return listed_; }

 private:
  std::optional<std::vector<int64_t>> listed_;
  int64_t size_;
};

RowSet wanted_rows(const Request& request);

// The packed rows of each sequence.
class Sequences {
 public:
  explicit Sequences(const std::vector<int64_t>& lengths) : offsets_(offsets_of(lengths)) {}

  int64_t count() const { return static_cast<int64_t>(offsets_.size()) - 1; }
  int64_t total() const { return offsets_.back(); }
  Range operator[](int64_t sequence) const { return {offsets_[sequence], offsets_[sequence + 1]}; }
  int64_t owner(int64_t row) const;

 private:
  std::vector<int64_t> offsets_;
};

// The key heads that a request wants, out of the size `name`.
struct KeyHeads {
  KeyHeads() = default;
  KeyHeads(const Request& request, const std::string& name);

  int64_t count = 1;
  std::vector<int64_t> wanted{0};
};

// A packed input whose rows are `heads` vectors each.
class Input {
 public:
  Input(const Request& request, const std::string& name, int64_t heads = 1);

  int64_t width() const { return width_; }
  void read(int64_t row, int64_t head, double* values) const;
  void read(int64_t row, int64_t head, Range elements, double* values) const;
  double scalar(int64_t row, int64_t head) const { return tensor_.get(row * heads_ + head); }

 private:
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

  std::span<double> value(int64_t slot, int64_t head = 0);
  std::span<double> limit(int64_t slot, int64_t head = 0);
  const Expected& expected() const { return expected_; }

 private:
  Expected expected_;
  int64_t heads_;
  int64_t value_width_;
  int64_t limit_width_;
};

Results results_of(const std::map<std::string, Output>& outputs);

// Starts the tasks in order on OpenMP's threads. All run, even if one throws; then that is thrown.
void run_tasks(int64_t count, const std::function<void(int64_t)>& task);

}  // namespace seamcheck::reference
