#include "reference/drivers/attention_plan.hpp"

#include <algorithm>

namespace seamcheck::reference {
namespace {

// Tall blocks share the work of reading keys; short ones waste less on a mask's edge.
int64_t rows_per_block(int64_t keys) {
  constexpr int64_t kMostScores = int64_t{1} << 23;
  return std::min(std::clamp<int64_t>(keys / 8, 48, 256), kMostScores / (keys + 1));
}

// The same keys, as ascending ranges that are neither empty nor adjacent.
std::vector<Range> merged(std::vector<Range> ranges) {
  std::ranges::sort(ranges, {}, &Range::begin);
  std::vector<Range> result;
  for (const Range& range : ranges) {
    if (range.size() <= 0) continue;
    if (result.empty() || range.begin > result.back().end) result.push_back(range);
    result.back().end = std::max(result.back().end, range.end);
  }
  return result;
}

std::vector<Range> keys_seen(const Mask& mask, int64_t sequence, int64_t query) {
  return merged(mask.keys_seen_by(sequence, query));
}

RowSet readers_of(const AttentionPlan& plan, const Mask& mask) {
  std::vector<Range> ranges;
  for (int64_t slot = 0; slot < plan.keys.size(); ++slot) {
    const int64_t row = plan.keys.row(slot);
    const int64_t sequence = plan.key_sequences.owner(row);
    const int64_t first = plan.query_sequences[sequence].begin;
    const Range seeing = mask.queries_seeing(sequence, row - plan.key_sequences[sequence].begin);
    ranges.push_back({first + seeing.begin, first + seeing.end});
  }
  std::vector<int64_t> rows;
  for (const Range& range : merged(std::move(ranges))) {
    for (int64_t row = range.begin; row < range.end; ++row) rows.push_back(row);
  }
  return RowSet(std::move(rows));
}

void add_blocks(AttentionPlan& plan, const RowSet& rows, bool serves_queries, bool serves_keys) {
  for (int64_t sequence = 0; sequence < plan.query_sequences.count(); ++sequence) {
    const Range slots = rows.slots(plan.query_sequences[sequence]);
    const int64_t step =
        std::max<int64_t>(1, rows_per_block(plan.key_sequences[sequence].size()) / plan.group);
    for (const int64_t head : plan.key_heads.wanted) {
      for (const Range part : split(slots, step)) {
        plan.blocks.push_back({sequence, head, part, serves_queries, serves_keys,
                               serves_keys && part.begin > slots.begin});
      }
    }
  }
}

}  // namespace

AttentionPlan::AttentionPlan(const Request& request, const Mask& mask)
    : query_sequences(request.problem.layout.lengths),
      key_sequences(request.problem.keys().lengths),
      key_heads(request, "hkv"),
      group(request.problem.integer("hq") / key_heads.count),
      queries(wanted_rows(request)),
      keys(request.sample ? RowSet(request.sample->key_rows) : RowSet(key_sequences.total())),
      readers(0) {
  const bool gradients = request.problem.gradients;
  add_blocks(*this, queries, true, gradients && !request.sample);
  if (!gradients || !request.sample) return;
  const bool sums_sinks = request.problem.extras.contains("sinks") && keys.size() > 0;
  readers = sums_sinks ? RowSet(query_sequences.total()) : readers_of(*this, mask);
  add_blocks(*this, readers, false, true);
}

BlockMask::BlockMask(const AttentionPlan& plan, const QueryBlock& block, const Mask& mask) {
  const int64_t first_query = plan.query_sequences[block.sequence].begin;
  const int64_t first_key = plan.key_sequences[block.sequence].begin;
  std::vector<Range> all;
  for (int64_t slot = block.slots.begin; slot < block.slots.end; ++slot) {
    query_rows.push_back((block.serves_queries ? plan.queries : plan.readers).row(slot));
    seen.push_back(keys_seen(mask, block.sequence, query_rows.back() - first_query));
    all.insert(all.end(), seen.back().begin(), seen.back().end());
  }
  for (const Range& range : merged(std::move(all))) {
    for (int64_t key = range.begin; key < range.end; ++key) key_rows.push_back(first_key + key);
  }
  for (std::vector<Range>& ranges : seen) {
    int64_t& count = counts.emplace_back(0);
    for (Range& range : ranges) {
      count += range.size();
      const int64_t column =
          std::ranges::lower_bound(key_rows, first_key + range.begin) - key_rows.begin();
      range = {column, column + range.size()};
    }
  }
}

std::vector<int64_t> BlockMask::keep_keys(const RowSet& keys) {
  std::vector<int64_t> columns;
  std::vector<int64_t> kept;
  const Range slots =
      key_rows.empty() ? Range{} : keys.slots({key_rows.front(), key_rows.back() + 1});
  for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
    const auto found = std::ranges::lower_bound(key_rows, keys.row(slot));
    if (*found != keys.row(slot)) continue;
    columns.push_back(found - key_rows.begin());
    kept.push_back(*found);
  }
  key_rows = std::move(kept);
  const RowSet remaining(columns);
  for (std::vector<Range>& ranges : seen) {
    for (Range& range : ranges) range = remaining.slots(range);
  }
  return columns;
}

}  // namespace seamcheck::reference
