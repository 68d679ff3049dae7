// Runs ops/rope.hpp and its limits on one token at a time.
#include "reference/limits/rope.hpp"

#include "reference/drivers/tasks.hpp"
#include "reference/drivers/tensors.hpp"
#include "reference/ops/rope.hpp"

namespace seamcheck::reference {
namespace {

// The position that each pair of a packed row turns by.
Row positions_of(const Request& request, const Sequences& sequences, int64_t row, int64_t pairs) {
  if (!request.problem.extras.contains("positions")) {
    return Row::Constant(pairs, static_cast<double>(row - sequences[sequences.owner(row)].begin));
  }
  const Row given = Input(request, "positions").all_heads(row);
  if (!request.problem.extras.contains("axis")) return Row::Constant(pairs, given[0]);
  const Row axis = Input(request, "axis").all_heads(0);
  return axis.unaryExpr([&](double column) { return given[static_cast<int64_t>(column)]; });
}

}  // namespace

Results rope(const Request& request) {
  const Problem& problem = request.problem;
  const Precision precision(problem.dtype);
  const int64_t heads = problem.integer("h");
  const double factor = problem.real("factor");
  const Row inv_freq = Input(request, "inv_freq").all_heads(0);
  const int64_t first =
      problem.word("channels") == "last" ? problem.integer("d") - problem.integer("r") : 0;
  const ops::rope::Pairs pairs =
      ops::rope::pairs(first, inv_freq.size(), problem.word("pairs") == "adjacent");
  const Sequences sequences(problem.layout.lengths);
  const RowSet rows = wanted_rows(request);

  const auto turn = [&](const std::string& from, const std::string& to, double sign) {
    const Input input(request, from, heads);
    Output output(problem, to, rows);
    run_tasks(rows.size(), [&](int64_t slot) {
      const int64_t row = rows.row(slot);
      const Array x = input.all_heads(row);
      const Row angles = sign * positions_of(request, sequences, row, inv_freq.size()) * inv_freq;
      const Array y = ops::rope::rotate(x, pairs, angles, factor);
      const Array limit = limits::rope::limit(precision, x, pairs, angles, factor);
      output.value(slot) = Row::Map(y.data(), y.size());
      output.limit(slot) = Row::Map(limit.data(), limit.size());
    });
    return output.expected();
  };
  Results results = {{"y", turn("x", "y", 1)}};
  if (problem.gradients) results["dx"] = turn("dy", "dx", -1);
  return results;
}

}  // namespace seamcheck::reference
