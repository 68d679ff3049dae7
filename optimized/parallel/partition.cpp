// Cutting a shard out of the whole is local; the adjoint gathers the shards on every rank.
#include "optimized/parallel/ops.hpp"
#include "optimized/parallel/redistribute.hpp"

namespace seamcheck::optimized::parallel {

RowRuns runs_into_shard(const Shards& shards, int rank) {
  return match(shards.whole().spans(0, Extent::padded), shards.spans(rank, Extent::padded));
}

void forward(Rank& rank, const PartitionOp& /*op*/, const PartitionOp::Tensors& t) {
  if (rank.reads_offsets()) return rank.roll({t.x, t.y}, 0, Extent::padded);
  rank.move(t.x, t.y, rank.once([&] { return runs_into_shard(rank.shards(), rank.number()); }));
}

void backward(Rank& rank, const PartitionOp& /*op*/, const PartitionOp::Tensors& t) {
  if (rank.reads_offsets()) return rank.roll({t.dy, t.dx}, 0, Extent::padded);
  const Shards& whole = rank.once([&] { return rank.shards().whole(); });
  redistribute(rank, {.from = holdings_of(rank.shards(), Extent::padded),
                      .to = holdings_of(whole, Extent::padded),
                      .cargo = {{t.dy, t.dx}}});
}

}  // namespace seamcheck::optimized::parallel
