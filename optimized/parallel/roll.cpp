// A roll relabels each row with its new position, and sends it to the rank that holds that
// position. Only rows that cross the edge of a piece leave their rank.
#include <algorithm>
#include <bit>

#include "optimized/parallel/ops.hpp"
#include "optimized/parallel/redistribute.hpp"

namespace seamcheck::optimized::parallel {
namespace {

// Any larger shift also empties every sequence, and this one is safe to negate and add.
int64_t shift_of(const RollOp& op) { return std::clamp(op.shift, -kMaxRows, kMaxRows); }

uint64_t fill_bits(const RollOp& op) {
  if (op.dtype == DType::int64 && std::holds_alternative<int64_t>(op.fill)) {
    return std::bit_cast<uint64_t>(std::get<int64_t>(op.fill));
  }
  return bits_of(op.dtype,
                 std::visit([](auto fill) { return static_cast<double>(fill); }, op.fill));
}

void roll(Rank& rank, const RollOp& op, const Cargo& cargo, int64_t shift, uint64_t fill) {
  const Extent extent = op.shift_padding ? Extent::padded : Extent::real;
  if (rank.reads_offsets()) {
    return rank.roll({.from = cargo.from, .to = cargo.to, .fill_bits = fill}, shift, extent);
  }
  const Shards& shards = rank.shards();
  const auto shifted = [&](int holder) {
    Spans spans = shards.spans(holder, extent);
    for (Span& span : spans) span.first_position += shift;
    return spans;
  };
  const Table<RowRun> fills =
      rank.table(rank.once([&] { return shards.fills(rank.number(), extent, shift); }));
  redistribute(rank, {.from = shifted, .to = holdings_of(shards, extent), .cargo = {cargo}});
  rank.move({.to = cargo.to, .runs = fills, .fill_bits = fill});
}

}  // namespace

void forward(Rank& rank, const RollOp& op, const RollOp::Tensors& t) {
  roll(rank, op, {t.x, t.y}, shift_of(op), fill_bits(op));
  if (op.sum) rank.launch(&Kernels::sum_rows, {.x = t.y, .total = t.sum.data});
}

void backward(Rank& rank, const RollOp& op, const RollOp::Tensors& t) {
  roll(rank, op, {t.dy, t.dx}, -shift_of(op), 0);
}

}  // namespace seamcheck::optimized::parallel
