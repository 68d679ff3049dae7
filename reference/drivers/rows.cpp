#include "reference/drivers/rows.hpp"

#include <algorithm>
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

std::vector<Range> split(Range range, int64_t size) {
  std::vector<Range> parts;
  for (int64_t begin = range.begin; begin < range.end; begin += size) {
    parts.push_back({begin, std::min(begin + size, range.end)});
  }
  return parts;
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

}  // namespace seamcheck::reference
