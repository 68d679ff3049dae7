#include <algorithm>
#include <cstring>

#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

// Whether every wrong row of y lies in the tail, and holds the row of x that `source` names.
bool tail_comes_from(const Evidence& evidence, const std::function<int64_t(int64_t row)>& source) {
  const OutputErrors& errors = evidence.errors[0];
  const Tensor& x = evidence.observation.inputs.at("x");
  const Tensor& y = evidence.observation.outputs.at("y")[0];
  const int64_t bytes = errors.shape.row_size() * size_of(x.dtype());
  const int64_t tail_start = errors.shape.rows - evidence.observation.problem.layout.tail;
  return std::ranges::all_of(errors.wrong_rows, [&](int64_t row) {
    const int64_t from = row < tail_start ? -1 : source(row);
    return from >= 0 && from < errors.shape.rows &&
           std::memcmp(y.data() + row * bytes, x.data() + from * bytes, bytes) == 0;
  });
}

// A search for a row's sequence ends at the last one. The index then runs on from the rank's last
// chunk of that sequence, or starts again from its beginning.
bool tail_is_in_last_sequence(const Evidence& evidence) {
  const Layout& layout = evidence.observation.problem.layout;
  const reference::Placement& placement = evidence.geometry.placement({});
  const int64_t tail_start = layout.rows() - layout.tail;
  const auto running_on = [&](int64_t row) -> int64_t {
    const RowOrigin& origin = placement.origins()[row];
    const std::vector<int64_t>& rows = placement.shard_rows(origin.rank);
    const int64_t before = std::ranges::lower_bound(rows, tail_start) - rows.begin() - 1;
    return before < 0 ? -1 : rows[before] + origin.local_row - before;
  };
  return tail_comes_from(evidence, running_on) ||
         tail_comes_from(evidence, [&](int64_t row) { return row - layout.padded.back(); });
}

}  // namespace

void add_partition_hypotheses(Hypotheses& list, const Evidence& evidence) {
  const OutputErrors& errors = evidence.errors[0];
  if (errors.spec->name != "y" || !errors.failed()) return;
  if (evidence.observation.problem.layout.tail == 0) return;
  list.push_back({"tail_in_last_sequence",
                  "the rows past the last offset are indexed as part of the last sequence, and "
                  "not sharded as one of their own",
                  [&] { return tail_is_in_last_sequence(evidence); }, true});
}

}  // namespace seamcheck::judge
