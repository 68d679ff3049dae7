// Each stretch of consecutive positions is convolved with a halo of the width - 1 tokens before it,
// and for gradients those after it too. A halo names positions, not a neighbour, so it is right
// however many short or empty pieces it reaches across. Stripes are first dealt out contiguously.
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

// All but the views.
ConvForward arguments_for(Rank& rank, const Conv1dOp& op, const Conv1dOp::Tensors& t,
                          const Shards& shards) {
  const auto stretches = [&] { return stretches_of(shards.pieces(rank.number())); };
  return {.pieces = rank.ranks() == 1 ? rank.pieces() : rank.table(rank.once(stretches)),
          .weight = rank.weights(t.weight),
          .bias = rank.weights(t.bias),
          .width = static_cast<int32_t>(op.w),
          .silu = op.silu};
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

// Where the kernel writes this rank's part of a weight's gradient, which `sums` then completes.
float* partial_sum(Rank& rank, const View& total, Redistribution& sums) {
  if (!total.present() || rank.ranks() == 1) return rank.weights(total);
  sums.cargo.push_back({rank.scratch(total), total});
  return static_cast<float*>(sums.cargo.back().from.data);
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
}

void backward(Rank& rank, const Conv1dOp& op, const Conv1dOp::Tensors& t) {
  Arrangement work(rank, deal_for(rank));
  Redistribution sums{.from = replicated(1), .to = replicated(1), .delivery = Delivery::sum};
  ConvBackward arguments{.forward = arguments_for(rank, op, t, work.shards()),
                         .dy = work.input(t.dy),
                         .dx = work.output(t.dx),
                         .dweight = partial_sum(rank, t.dweight, sums),
                         .dbias = partial_sum(rank, t.dbias, sums)};
  arguments.forward.x = work.input(t.x);
  work.fetch();
  const std::vector<Halo> halos = exchange_halos(rank, work.shards(), arguments.forward,
                                                 {arguments.forward.x, arguments.dy}, true);
  arguments.forward.x_before = halos[0].before;
  arguments.x_after = halos[0].after;
  arguments.dy_after = halos[1].after;
  rank.launch(&Kernels::conv_backward, arguments);
  work.deliver();
  redistribute(rank, sums);
}

}  // namespace seamcheck::optimized::parallel
