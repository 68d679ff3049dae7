// Faults in the range of keys that each query is given.
#include "harness/faults/family.hpp"
#include "optimized/parallel/views.hpp"

namespace seamcheck::faults {
namespace {

struct Range {
  int32_t lo, hi;
};

// Gives a query's range, from those that the kernel was called with.
using NewRange = Range (*)(const View& ranges, const HeadRow& at);

Range range_at(const View& ranges, const HeadRow& at, int32_t row) {
  const auto* pair = reinterpret_cast<const int32_t*>(at.in(ranges).address(row, 0));
  return {pair[0], pair[1]};
}

template <class Arguments>
void replace_ranges(Injector& injector, NewRange new_range) {
  injector.replace<Arguments>([new_range](Arguments& args) {
    if (!args.key_range.present()) return compute(args);
    const View given = args.key_range;
    std::vector<Range> ranges(int64_t{given.batch} * given.tokens);
    for_each_row(args.queries, 1, [&](const HeadRow& at) {
      ranges[at.piece.batch * given.tokens + at.piece.first_row + at.row] = new_range(given, at);
    });
    args.key_range = parallel::densely(given);
    args.key_range.data = ranges.data();
    compute(args);
  });
}

Injection with_ranges(bool (*applies)(const Problem&), NewRange new_range) {
  return [=](Injector& injector) {
    if (!applies(injector.problem())) return;
    replace_ranges<AttentionForward>(injector, new_range);
    replace_ranges<AttentionBackward>(injector, new_range);
  };
}

Range every_key(const View& /*ranges*/, const HeadRow& /*at*/) { return {0, INT32_MAX}; }

}  // namespace

void add_range_faults(Catalogue& faults) {
  faults.family("Key ranges");
  faults.add(
      {"key-range-dropped-under-cp", "attention", "huggingface/trl#6843",
       "Under cp, the caller's mask is replaced by the plain one",
       "lens=24,40 with=key_range sp=2"},
      with_ranges([](const Problem& problem) { return problem.sharding.cp > 1; }, every_key));
  faults.add({"key-range-includes-its-end", "attention", kNoReport,
              "A range that is not empty takes the key at hi too", "lens=24,40 causal=1"},
             with_ranges(is_unsharded, [](const View& ranges, const HeadRow& at) {
               const auto [lo, hi] = range_at(ranges, at, at.row);
               return Range{lo, lo < hi && hi < INT32_MAX ? hi + 1 : hi};
             }));
  faults.add(
      {"key-range-empty-means-all", "attention", kNoReport,
       "An empty range is taken for no range, so its query sees every key", "lens=24,40 causal=1"},
      with_ranges(is_unsharded, [](const View& ranges, const HeadRow& at) {
        const Range own = range_at(ranges, at, at.row);
        return own.lo == own.hi ? every_key(ranges, at) : own;
      }));
  faults.add({"key-range-assumed-to-ascend", "attention", kNoReport,
              "A tile of queries loads the keys from its first row's lo to its last row's hi",
              "lens=1x8 with=key_range"},
             with_ranges(is_unsharded, [](const View& ranges, const HeadRow& at) {
               const int32_t first = at.row / kTile * kTile;
               const int32_t last = std::min(first + kTile, at.piece.rows) - 1;
               const Range own = range_at(ranges, at, at.row);
               return Range{std::max(own.lo, range_at(ranges, at, first).lo),
                            std::min(own.hi, range_at(ranges, at, last).hi)};
             }));
  faults.add_backward(
      {"key-range-dropped-in-backward", "attention", kNoReport,
       "Only the forward pass reads the ranges", "lens=24,40 causal=1 grad=1"},
      altering<AttentionBackward>([](AttentionBackward& args) { args.key_range = {}; }));
}

}  // namespace seamcheck::faults
