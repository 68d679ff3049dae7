// Each stretch of consecutive positions is convolved with a halo of the width - 1 tokens before it,
// and for gradients those after it too. A halo names positions, not a neighbour, so it is right
// however many short or empty pieces it reaches across. Stripes are first dealt out contiguously.
#include "optimized/parallel/arrangement.hpp"
#include "optimized/parallel/ops.hpp"

namespace seamcheck::optimized::parallel {
namespace {

Deal deal_for(const Problem& problem) {
  return problem.sharding.partition == Partition::striped ? Deal::contiguous : Deal::in_place;
}

int32_t width_of(const Problem& problem) { return static_cast<int32_t>(problem.integer("w")); }

// All but the views.
ConvForward arguments_for(Rank& rank, const Shards& shards) {
  Pieces stretches;
  for (const Span& span : shards.spans(rank.number())) {
    stretches.push_back(
        {.batch = span.batch,
         .first_row = span.first_row,
         .rows = span.rows,
         .length = static_cast<int32_t>(rank.problem().layout.lengths[span.sequence]),
         .first_position = static_cast<int32_t>(span.first_position)});
  }
  return {.pieces = rank.table(std::move(stretches)),
          .weight = rank.weights("weight"),
          .bias = rank.weights("bias"),
          .width = width_of(rank.problem()),
          .silu = rank.problem().word("activation") == "silu"};
}

struct Halo {
  View before, after;
};

// One exchange for all tensors. Positions outside a sequence match nothing and stay unwritten.
std::vector<Halo> exchange_halos(Rank& rank, const Shards& shards, const std::vector<View>& tensors,
                                 bool with_after) {
  const int32_t reach = width_of(rank.problem()) - 1;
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
  const auto stretches = static_cast<int32_t>(shards.spans(rank.number()).size());
  Redistribution exchange{.from = holdings_of(shards), .to = wanted};
  std::vector<Halo> halos;
  for (const View& tensor : tensors) {
    const View both = rank.scratch(tensor, stretches, with_after ? 2 * reach : reach);
    exchange.cargo.push_back({tensor, both});
    halos.push_back(
        {token_slice(both, 0, reach), with_after ? token_slice(both, reach, reach) : View{}});
  }
  redistribute(rank, exchange);
  return halos;
}

// Where the kernel writes this rank's part of a weight's gradient, which `sums` then completes.
float* partial_sum(Rank& rank, const std::string& name, Redistribution& sums) {
  float* total = rank.weights(name);
  if (total == nullptr || rank.ranks() == 1) return total;
  const View row = densely({.data = total,
                            .batch = 1,
                            .tokens = 1,
                            .heads = 1,
                            .dim = static_cast<int32_t>(element_count(rank.tensor(name).shape))});
  sums.cargo.push_back({rank.scratch(row), row});
  return static_cast<float*>(sums.cargo.back().from.data);
}

}  // namespace

void conv1d_forward(Rank& rank) {
  Arrangement work(rank, deal_for(rank.problem()));
  ConvForward arguments = arguments_for(rank, work.shards());
  arguments.x = work.input(rank.view("x"));
  arguments.y = work.output(rank.view("y"));
  work.fetch();
  arguments.x_before = exchange_halos(rank, work.shards(), {arguments.x}, false)[0].before;
  rank.launch(&Kernels::conv_forward, arguments);
  work.deliver();
}

void conv1d_backward(Rank& rank) {
  Arrangement work(rank, deal_for(rank.problem()));
  Redistribution sums{.from = replicated(1), .to = replicated(1), .delivery = Delivery::sum};
  ConvBackward arguments{.forward = arguments_for(rank, work.shards()),
                         .dy = work.input(rank.view("dy")),
                         .dx = work.output(rank.view("dx")),
                         .dweight = partial_sum(rank, "dweight", sums),
                         .dbias = partial_sum(rank, "dbias", sums)};
  arguments.forward.x = work.input(rank.view("x"));
  work.fetch();
  const std::vector<Halo> halos =
      exchange_halos(rank, work.shards(), {arguments.forward.x, arguments.dy}, true);
  arguments.forward.x_before = halos[0].before;
  arguments.x_after = halos[0].after;
  arguments.dy_after = halos[1].after;
  rank.launch(&Kernels::conv_backward, arguments);
  work.deliver();
  redistribute(rank, sums);
}

}  // namespace seamcheck::optimized::parallel
