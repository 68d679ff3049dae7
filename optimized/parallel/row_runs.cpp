#include "optimized/parallel/row_runs.hpp"

#include <algorithm>
#include <cstring>

namespace seamcheck::optimized::parallel {
namespace {

bool continues(const RowRun& last, const RowRun& next) {
  const bool same_source = last.from_row == RowRun::kFill || next.from_row == RowRun::kFill
                               ? last.from_row == next.from_row
                               : next.from_batch == last.from_batch &&
                                     next.from_step == last.from_step &&
                                     next.from_row == last.from_row + last.rows * last.from_step;
  return same_source && next.to_batch == last.to_batch && next.to_step == last.to_step &&
         next.to_row == last.to_row + last.rows * last.to_step;
}

// Has no rows if the two hold no position in common.
RowRun intersect(const Span& from, const Span& to) {
  const int64_t low = std::max(from.first_position, to.first_position);
  const int64_t high = std::min(from.last_position(), to.last_position());
  if (low > high) return {};
  const Span& coarse = from.step >= to.step ? from : to;
  const Span& fine = from.step >= to.step ? to : from;
  const int32_t step = coarse.step;
  const int64_t first =
      coarse.first_position + (low - coarse.first_position + step - 1) / step * step;
  if (first > high || (first - fine.first_position) % fine.step != 0) return {};
  const auto first_row_in = [first](const Span& span) {
    return span.first_row + static_cast<int32_t>((first - span.first_position) / span.step);
  };
  return {.from_batch = from.batch,
          .from_row = first_row_in(from),
          .from_step = step / from.step,
          .to_batch = to.batch,
          .to_row = first_row_in(to),
          .to_step = step / to.step,
          .rows = static_cast<int32_t>((high - first) / step + 1)};
}

}  // namespace

Spans spans_of(const Pieces& pieces) {
  Spans spans;
  spans.reserve(pieces.size());
  int32_t sequence = 0;
  for (const Piece& piece : pieces) {
    const auto add = [&](int32_t begin, int32_t end) {
      if (begin == end) return;
      spans.push_back({.sequence = sequence,
                       .batch = piece.batch,
                       .first_row = piece.first_row + begin,
                       .rows = end - begin,
                       .first_position = piece.position(begin),
                       .step = piece.step});
    };
    add(0, piece.split);
    add(piece.split, piece.rows);
    ++sequence;
  }
  return spans;
}

void RowRuns::add(RowRun run) {
  if (run.rows == 0) return;
  if (!runs_.empty() && continues(runs_.back(), run)) {
    runs_.back().rows += run.rows;
    return;
  }
  run.offset = rows();
  runs_.push_back(run);
}

void RowRuns::add_fill(int32_t batch, int32_t first_row, int32_t rows) {
  add({.from_row = RowRun::kFill, .to_batch = batch, .to_row = first_row, .rows = rows});
}

RowRuns RowRuns::into_message() const {
  RowRuns half;
  for (RowRun run : runs_) {
    run.to_batch = 0;
    run.to_row = run.offset;
    run.to_step = 1;
    half.add(run);
  }
  return half;
}

RowRuns RowRuns::out_of_message() const {
  RowRuns half;
  for (RowRun run : runs_) {
    run.from_batch = 0;
    run.from_row = run.offset;
    run.from_step = 1;
    half.add(run);
  }
  return half;
}

bool RowRuns::operator==(const RowRuns& other) const {
  return std::ranges::equal(runs_, other.runs_, [](const RowRun& a, const RowRun& b) {
    return std::memcmp(&a, &b, sizeof a) == 0;
  });
}

RowRuns match(const Spans& from, const Spans& to) {
  RowRuns runs;
  auto first = from.begin();
  for (const Span& target : to) {
    while (first != from.end() && first->sequence < target.sequence) ++first;
    for (auto source = first; source != from.end() && source->sequence == target.sequence;
         ++source) {
      runs.add(intersect(*source, target));
    }
  }
  return runs;
}

}  // namespace seamcheck::optimized::parallel
