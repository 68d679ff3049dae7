// Each stretch of consecutive positions is convolved with a halo of the width - 1 tokens before it,
// and for gradients those after it too. A halo names positions, not a neighbour, so it is right
// however many short or empty pieces it reaches across. Stripes are first dealt out contiguously.
#include <algorithm>

#include "optimized/parallel/arrangement.hpp"
#include "optimized/parallel/ops.hpp"

namespace seamcheck::optimized::parallel {
namespace {

Deal deal_for(const Rank& rank) {
  return rank.partition() == Partition::striped ? Deal::contiguous : Deal::in_place;
}

Pieces stretches_of(const Pieces& pieces) {
  Pieces stretches;
  for (const Span& span : spans_of(pieces)) {
    append(stretches, {.batch = span.batch,
                       .first_row = span.first_row,
                       .rows = span.rows,
                       .length = pieces[span.sequence].length,
                       .first_position = static_cast<int32_t>(span.first_position)});
  }
  return stretches;
}

// A cache with a token for each sequence, as one with a token for each of the rank's stretches.
View by_stretch(Rank& rank, const Shards& shards, const View& cache) {
  if (rank.ranks() == 1 || !cache.present()) return cache;
  const RowRuns& runs = rank.once([&] {
    RowRuns all;
    for (const Span& span : shards.spans(rank.number()))
      all.add({.from_row = span.sequence, .to_row = all.rows(), .rows = 1});
    return all;
  });
  const View own = rank.scratch(cache, 1, runs.rows());
  rank.move(cache, own, runs);
  return own;
}

// All but the views of tokens.
ConvForward arguments_for(Rank& rank, const Conv1dOp& op, const Conv1dOp::Tensors& t,
                          const Shards& shards) {
  const auto stretches = [&] { return stretches_of(shards.pieces(rank.number())); };
  return {.pieces = rank.ranks() == 1 ? rank.pieces() : rank.table(rank.once(stretches)),
          .weight = rank.weights(t.weight),
          .bias = rank.weights(t.bias),
          .width = static_cast<int32_t>(op.w),
          .silu = op.silu,
          .x0 = by_stretch(rank, shards, t.x0)};
}

struct Halo {
  View before, after;
};

// One exchange for all tensors. Positions outside a sequence match nothing and stay unwritten.
std::vector<Halo> exchange_halos(Rank& rank, const Shards& shards, const ConvForward& conv,
                                 const std::vector<View>& tensors, bool with_after) {
  const int32_t reach = conv.width - 1;
  if (rank.ranks() == 1 || reach == 0) return std::vector<Halo>(tensors.size());
  const auto wanted = [&](int holder) {
    Spans halos;
    int32_t stretch = 0;
    for (const Span& span : shards.spans(holder)) {
      Span halo{.sequence = span.sequence,
                .batch = stretch++,
                .rows = reach,
                .first_position = span.first_position - reach};
      halos.push_back(halo);
      halo.first_row = reach;
      halo.first_position = span.last_position() + 1;
      if (with_after) halos.push_back(halo);
    }
    return halos;
  };
  Redistribution exchange{.from = holdings_of(shards), .to = wanted};
  std::vector<Halo> halos;
  for (const View& tensor : tensors) {
    const View both = rank.scratch(tensor, conv.pieces.count, with_after ? 2 * reach : reach);
    exchange.cargo.push_back({tensor, both});
    halos.push_back(
        {token_slice(both, 0, reach), with_after ? token_slice(both, reach, reach) : View{}});
  }
  redistribute(rank, exchange);
  return halos;
}

enum class Edge { first, last };

// Caches are whole on every rank, so every rank gets the `reach` tokens at one edge of each
// sequence. Replaces the shards in `tensors` by views of those tokens, and returns their table.
Table<Piece> gather_edges(Rank& rank, Edge edge, int32_t reach, const std::vector<View*>& tensors) {
  if (rank.ranks() == 1) return rank.pieces();
  const Pieces& edges = rank.once([&] {
    Pieces pieces;
    for (const Piece& piece : rank.shards().pieces(0)) {
      const int32_t rows = std::min(reach, piece.length);
      append(pieces, {.first_row = rows_of(pieces),
                      .rows = rows,
                      .length = piece.length,
                      .first_position = edge == Edge::last ? piece.length - rows : 0});
    }
    return pieces;
  });
  Redistribution exchange{.from = holdings_of(rank.shards()),
                          .to = [&](int /*holder*/) { return spans_of(edges); }};
  for (View* tensor : tensors) {
    exchange.cargo.push_back({*tensor, rank.scratch(*tensor, 1, rows_of(edges))});
    *tensor = exchange.cargo.back().to;
  }
  redistribute(rank, exchange);
  return rank.table(edges);
}

}  // namespace

void forward(Rank& rank, const Conv1dOp& op, const Conv1dOp::Tensors& t) {
  Arrangement work(rank, deal_for(rank));
  ConvForward arguments = arguments_for(rank, op, t, work.shards());
  arguments.x = work.input(t.x);
  arguments.y = work.output(t.y);
  work.fetch();
  arguments.x_before =
      exchange_halos(rank, work.shards(), arguments, {arguments.x}, false)[0].before;
  rank.launch(&Kernels::conv_forward, arguments);
  work.deliver();
  if (!t.xt.present()) return;
  ConvCache cache{t.x, t.x0, t.xt};
  cache.pieces = gather_edges(rank, Edge::last, t.xt.dim, {&cache.x});
  rank.launch(&Kernels::conv_cache, cache);
}

void backward(Rank& rank, const Conv1dOp& op, const Conv1dOp::Tensors& t) {
  Arrangement work(rank, deal_for(rank));
  Totals totals(rank);
  ConvBackward arguments{.forward = arguments_for(rank, op, t, work.shards()),
                         .dy = work.input(t.dy),
                         .dx = work.output(t.dx),
                         .dweight = totals.part_of(t.dweight),
                         .dbias = totals.part_of(t.dbias),
                         .dxt = by_stretch(rank, work.shards(), t.dxt)};
  arguments.forward.x = work.input(t.x);
  work.fetch();
  const std::vector<Halo> halos = exchange_halos(rank, work.shards(), arguments.forward,
                                                 {arguments.forward.x, arguments.dy}, true);
  arguments.forward.x_before = halos[0].before;
  arguments.x_after = halos[0].after;
  arguments.dy_after = halos[1].after;
  rank.launch(&Kernels::conv_backward, arguments);
  work.deliver();
  totals.add_up();
  if (!t.dx0.present()) return;
  ConvCacheGradient cache{arguments.forward, t.dy, t.dxt, t.dx0};
  cache.forward.x = t.x;
  cache.forward.x_before = {};
  cache.forward.x0 = t.x0;
  cache.forward.pieces = gather_edges(rank, Edge::first, t.x0.dim, {&cache.forward.x, &cache.dy});
  rank.launch(&Kernels::conv_cache_gradient, cache);
}

}  // namespace seamcheck::optimized::parallel
