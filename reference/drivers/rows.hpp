// Which rows and heads a request wants, and the sequences that they belong to.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "reference/ops.hpp"
#include "reference/range.hpp"

namespace seamcheck::reference {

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

// Cuts `range` into parts of `size`, of which the last may be shorter.
std::vector<Range> split(Range range, int64_t size);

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

}  // namespace seamcheck::reference
