#include "reference/drivers/attention_plan.hpp"

#include <algorithm>

namespace seamcheck::reference {
namespace {

// Under a sample, a key gets gradients if this few queries see it, or if they have this few scores.
constexpr int64_t kFewQueries = 8;
constexpr int64_t kFewScores = int64_t{1} << 16;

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

// The candidates are the last key that each sampled query sees, and its sequence's last keys.
void sample_keys(AttentionPlan& plan, const Mask& mask, const std::vector<int64_t>& sampled) {
  std::vector<int64_t> queries = sampled;
  std::vector<int64_t> keys;
  for (const int64_t row : sampled) {
    const int64_t sequence = plan.query_sequences.owner(row);
    const int64_t first_query = plan.query_sequences[sequence].begin;
    const Range key_rows = plan.key_sequences[sequence];
    const auto consider = [&](int64_t key) {
      const Range seeing = mask.queries_seeing(sequence, key);
      if (seeing.size() > kFewQueries) {
        int64_t scores = 0;
        for (const Range& seen : keys_seen(mask, sequence, seeing.end - 1)) {
          scores += seen.size() * seeing.size();
        }
        if (scores > kFewScores) return;
      }
      keys.push_back(key_rows.begin + key);
      for (int64_t i = seeing.begin; i < seeing.end; ++i) queries.push_back(first_query + i);
    };
    const std::vector<Range> seen = keys_seen(mask, sequence, row - first_query);
    if (!seen.empty()) consider(seen.back().end - 1);
    for (int64_t i = 1; i <= std::min(kFewQueries, key_rows.size()); ++i) {
      consider(key_rows.size() - i);
    }
  }
  plan.queries = RowSet(std::move(queries));
  plan.keys = RowSet(std::move(keys));
}

}  // namespace

AttentionPlan::AttentionPlan(const Request& request, const Mask& mask)
    : query_sequences(request.problem.layout.lengths),
      key_sequences(request.problem.keys().lengths),
      key_heads(request, "hkv"),
      group(request.problem.integer("hq") / key_heads.count),
      queries(wanted_rows(request)),
      keys(key_sequences.total()) {
  if (request.sample && request.problem.gradients) sample_keys(*this, mask, request.sample->rows);
  for (int64_t sequence = 0; sequence < query_sequences.count(); ++sequence) {
    const Range slots = queries.slots(query_sequences[sequence]);
    const int64_t step =
        std::max<int64_t>(1, rows_per_block(key_sequences[sequence].size()) / group);
    for (const int64_t head : key_heads.wanted) {
      for (const Range part : split(slots, step)) {
        blocks.push_back({sequence, head, part, part.begin > slots.begin});
      }
    }
  }
}

BlockMask::BlockMask(const AttentionPlan& plan, const QueryBlock& block, const Mask& mask) {
  const int64_t first_query = plan.query_sequences[block.sequence].begin;
  const int64_t first_key = plan.key_sequences[block.sequence].begin;
  std::vector<Range> all;
  for (int64_t slot = block.slots.begin; slot < block.slots.end; ++slot) {
    query_rows.push_back(plan.queries.row(slot));
    seen.push_back(keys_seen(mask, block.sequence, query_rows.back() - first_query));
    all.insert(all.end(), seen.back().begin(), seen.back().end());
  }
  for (const Range& range : merged(std::move(all))) {
    for (int64_t key = range.begin; key < range.end; ++key) key_rows.push_back(first_key + key);
  }
  for (std::vector<Range>& ranges : seen) {
    for (Range& range : ranges) {
      const int64_t column =
          std::ranges::lower_bound(key_rows, first_key + range.begin) - key_rows.begin();
      range = {column, column + range.size()};
    }
  }
}

}  // namespace seamcheck::reference
