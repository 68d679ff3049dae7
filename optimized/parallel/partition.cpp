// Cutting a shard out of the whole is local; the adjoint gathers the shards on every rank.
#include <fmt/core.h>

#include "core/error.hpp"
#include "optimized/parallel/ops.hpp"
#include "optimized/parallel/passes.hpp"
#include "optimized/parallel/redistribute.hpp"

namespace seamcheck::optimized {
namespace parallel {
namespace {

RowRuns runs_into_shard(const Layout& layout, const Shards& shards, int rank) {
  return match(Shards(layout, {}).spans(0, Extent::padded), shards.spans(rank, Extent::padded));
}

}  // namespace

void partition_forward(Rank& rank) {
  rank.move(rank.view("x"), rank.view("y"),
            runs_into_shard(rank.problem().layout, rank.shards(), rank.number()));
}

void partition_backward(Rank& rank) {
  const Shards whole(rank.problem().layout, {});
  redistribute(rank, {.from = holdings_of(rank.shards(), Extent::padded),
                      .to = holdings_of(whole, Extent::padded),
                      .cargo = {{rank.view("dy"), rank.view("dx")}}});
}

}  // namespace parallel

std::vector<int64_t> partition_index_map(const Layout& layout, const Sharding& sharding, int rank) {
  validate(layout, sharding);
  if (rank < 0 || rank >= sharding.ranks()) {
    throw InvalidInput(fmt::format("there is no rank {} among {}", rank, sharding.ranks()));
  }
  const parallel::Shards shards(layout, sharding);
  const parallel::RowRuns runs = parallel::runs_into_shard(layout, shards, rank);
  std::vector<int64_t> map(shards.tokens());
  for (const RowRun& run : runs.runs()) {
    if (run.to_batch > 0) break;
    for (int32_t i = 0; i < run.rows; ++i) map[run.to_row + i] = run.from_row + i * run.from_step;
  }
  return map;
}

}  // namespace seamcheck::optimized
