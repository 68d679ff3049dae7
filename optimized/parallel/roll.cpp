// A roll relabels each row with its new position, and sends it to the rank that holds that
// position. Only rows that cross the edge of a piece leave their rank.
#include <algorithm>
#include <bit>

#include "optimized/parallel/ops.hpp"
#include "optimized/parallel/redistribute.hpp"

namespace seamcheck::optimized::parallel {
namespace {

// Any larger shift also empties every sequence, and this one is safe to negate and add.
int64_t shift_of(const Problem& problem) {
  return std::clamp(problem.integer("shift"), -kMaxRows, kMaxRows);
}

uint64_t fill_bits(const Problem& problem) {
  const Value fill = problem.value("fill");
  if (problem.dtype == DType::int64 && std::holds_alternative<int64_t>(fill)) {
    return std::bit_cast<uint64_t>(std::get<int64_t>(fill));
  }
  return bits_of(problem.dtype, problem.real("fill"));
}

void roll(Rank& rank, const Cargo& cargo, int64_t shift, uint64_t fill) {
  const Extent extent = rank.problem().word("padding") == "shift" ? Extent::padded : Extent::real;
  const Shards& shards = rank.shards();
  const auto shifted = [&](int holder) {
    Spans spans = shards.spans(holder, extent);
    for (Span& span : spans) span.first_position += shift;
    return spans;
  };
  const Table<RowRun> fills = rank.table(shards.fills(rank.number(), extent, shift));
  redistribute(rank, {.from = shifted, .to = holdings_of(shards, extent), .cargo = {cargo}});
  rank.move({.to = cargo.to, .runs = fills, .fill_bits = fill});
}

}  // namespace

void roll_forward(Rank& rank) {
  const View y = rank.view("y");
  const TensorRef* sum = rank.has("sum") ? &rank.tensor("sum") : nullptr;
  roll(rank, {rank.view("x"), y}, shift_of(rank.problem()), fill_bits(rank.problem()));
  if (sum != nullptr) rank.launch(&Kernels::sum_rows, {.x = y, .total = sum->data});
}

void roll_backward(Rank& rank) {
  roll(rank, {rank.view("dy"), rank.view("dx")}, -shift_of(rank.problem()), 0);
}

}  // namespace seamcheck::optimized::parallel
