// Each rank sums and counts its own piece of each sequence, and every rank gets all of these parts.
// Nothing is divided before then, so it does not matter how unevenly the tokens count.
#include "optimized/parallel/ops.hpp"
#include "optimized/parallel/redistribute.hpp"

namespace seamcheck::optimized::parallel {
namespace {

// Without a mask, it is a mask of ones that is rolled. `tokens` has the shape of a mask.
View rolled_mask(Rank& rank, const LossOp& op, View mask, const View& tokens) {
  if (op.shift == 0) return mask;
  if (!mask.present()) {
    mask = rank.scratch(tokens, DType::uint8);
    if (rank.reads_offsets()) {  // Such a plan has no tables. This shift leaves only the fill.
      rank.roll({.from = mask, .to = mask, .fill_bits = 1}, kMaxRows, Extent::padded);
    } else {
      rank.fill(mask, 1);
    }
  }
  const View rolled = rank.scratch(mask);
  forward(rank, RollOp{.dtype = mask.dtype, .shift = op.shift}, {.x = mask, .y = rolled});
  return rolled;
}

LossParts gather_parts(Rank& rank, const LossOp& op, const View& x, const View& mask) {
  const int32_t sequences = rank.pieces().count;
  const View own = rank.scratch({.dtype = DType::fp64, .heads = 1, .dim = 2}, 1, sequences);
  rank.launch(&Kernels::loss_sums, {x, mask, rank.pieces(), static_cast<double*>(own.data)});
  View all = own;
  if (rank.ranks() > 1) {
    all.heads = rank.ranks();
    all = rank.scratch(all);
    redistribute(
        rank, {replicated(sequences), replicated(sequences), {{own, all}}, Delivery::gather_heads});
  }
  return {static_cast<const double*>(all.data), sequences, rank.ranks(), op.reduction};
}

}  // namespace

void forward(Rank& rank, const LossOp& op, const LossOp::Tensors& t) {
  const LossParts parts = gather_parts(rank, op, t.x, rolled_mask(rank, op, t.mask, t.x));
  rank.launch(&Kernels::loss_forward,
              {parts, rank.weights(t.loss), rank.weights<int32_t>(t.count)});
}

void backward(Rank& rank, const LossOp& op, const LossOp::Tensors& t) {
  const View mask = rolled_mask(rank, op, t.mask, t.dx);
  const LossParts parts = gather_parts(rank, op, {}, mask);
  rank.launch(&Kernels::loss_backward, {parts, mask, t.dx, rank.pieces(), rank.weights(t.dloss)});
}

}  // namespace seamcheck::optimized::parallel
