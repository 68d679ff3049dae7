// The gated delta rule is serial in tokens and independent in heads. So either each rank takes
// whole sequences of some heads, or ranks keep consecutive tokens and pass the state along.
#include <fmt/core.h>

#include "core/error.hpp"
#include "optimized/parallel/arrangement.hpp"
#include "optimized/parallel/ops.hpp"
#include "optimized/parallel/state_passing.hpp"

namespace seamcheck::optimized::parallel {
namespace {

bool passes_states(const Rank& rank) {
  return rank.ranks() > 1 && gdn_scheme(rank.problem()) == Scheme::state_passing;
}

Deal deal_for(const Rank& rank) { return passes_states(rank) ? Deal::contiguous : Deal::by_head; }

// What both passes read.
template <class Arguments>
Arguments inputs_of(Rank& rank, Arrangement& work) {
  return {.q = work.input(rank.view("q")),
          .k = work.input(rank.view("k")),
          .v = work.input(rank.view("v")),
          .g = work.input(rank.scalars("g")),
          .beta = work.input(rank.scalars("beta")),
          .h0 = rank.states("h0"),
          .scale = static_cast<float>(rank.problem().real("scale")),
          .l2norm = rank.problem().flag("l2norm")};
}

View own_heads(const Rank& rank, const View& states) {
  return head_share(states, rank.number(), rank.ranks());
}

// Runs the kernel on the rank's heads, and gives every rank all heads of the states in `result`.
template <class Arguments>
void run_own_heads(Rank& rank, const Arrangement& work, Kernel<Arguments> Kernels::*kernel,
                   Arguments arguments, View Arguments::*result) {
  const View whole = arguments.*result;
  const bool gathers = rank.ranks() > 1 && whole.present();
  if (gathers) arguments.*result = rank.scratch(own_heads(rank, whole));
  arguments.h0 = own_heads(rank, arguments.h0);
  arguments.pieces = work.table();
  rank.launch(kernel, arguments);
  if (!gathers) return;
  redistribute(rank, {.from = replicated(whole.tokens),
                      .to = replicated(whole.tokens),
                      .cargo = {{arguments.*result, whole}},
                      .delivery = Delivery::gather_heads});
}

}  // namespace

Scheme gdn_scheme(const Problem& problem) {
  const int ranks = problem.sharding.ranks();
  const bool heads_divide = problem.integer("hk") % ranks == 0;
  if (problem.scheme == Scheme::all_to_all && !heads_divide) {
    throw Unsupported(fmt::format(
        "all_to_all cannot share hk={} key heads among {} ranks; state_passing can run it",
        problem.integer("hk"), ranks));
  }
  if (problem.scheme != Scheme::automatic) return problem.scheme;
  return heads_divide ? Scheme::all_to_all : Scheme::state_passing;
}

void gdn_forward(Rank& rank) {
  Arrangement work(rank, deal_for(rank));
  auto arguments = inputs_of<GdnForward>(rank, work);
  arguments.o = work.output(rank.view("o"));
  arguments.ht = rank.states("ht");
  work.fetch();
  if (passes_states(rank)) {
    pass_states_forward(rank, work.shards(), arguments);
  } else {
    run_own_heads(rank, work, &Kernels::gdn_forward, arguments, &GdnForward::ht);
  }
  work.deliver();
}

void gdn_backward(Rank& rank) {
  Arrangement work(rank, deal_for(rank));
  auto arguments = inputs_of<GdnBackward>(rank, work);
  arguments.d_o = work.input(rank.view("do"));
  arguments.dht = rank.states("dht");
  arguments.dq = work.output(rank.view("dq"));
  arguments.dk = work.output(rank.view("dk"));
  arguments.dv = work.output(rank.view("dv"));
  arguments.dg = work.output(rank.scalars("dg"));
  arguments.dbeta = work.output(rank.scalars("dbeta"));
  arguments.dh0 = rank.states("dh0");
  arguments.deterministic = rank.problem().deterministic;
  work.fetch();
  if (passes_states(rank)) {
    pass_states_backward(rank, work.shards(), arguments);
  } else {
    arguments.dht = own_heads(rank, arguments.dht);
    run_own_heads(rank, work, &Kernels::gdn_backward, arguments, &GdnBackward::dh0);
  }
  work.deliver();
}

}  // namespace seamcheck::optimized::parallel
