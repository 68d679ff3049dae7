// The gated delta rule is serial in tokens and independent in heads. So either each rank takes
// whole sequences of some heads, or ranks keep consecutive tokens and pass the state along.
#include <fmt/core.h>

#include "core/error.hpp"
#include "optimized/parallel/arrangement.hpp"
#include "optimized/parallel/ops.hpp"
#include "optimized/parallel/state_passing.hpp"

namespace seamcheck::optimized::parallel {
namespace {

// The deal is contiguous for state passing.
Deal deal_for(const Rank& rank, const GdnOp& op) {
  const bool heads_divide = op.hk % rank.ranks() == 0;
  if (rank.scheme() == Scheme::all_to_all && !heads_divide) {
    throw Unsupported(fmt::format(
        "all_to_all cannot share hk={} key heads among {} ranks; state_passing can run it", op.hk,
        rank.ranks()));
  }
  const bool passes_states = rank.scheme() == Scheme::state_passing || !heads_divide;
  return rank.ranks() > 1 && passes_states ? Deal::contiguous : Deal::by_head;
}

// What both passes read.
template <class Arguments>
Arguments inputs_of(const GdnOp& op, const GdnOp::Tensors& t, Arrangement& work) {
  return {.q = work.input(t.q),
          .k = work.input(t.k),
          .v = work.input(t.v),
          .g = work.input(t.g),
          .beta = work.input(t.beta),
          .h0 = t.h0,
          .scale = static_cast<float>(op.scale.value_or(1)),
          .l2norm = op.l2norm};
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

void forward(Rank& rank, const GdnOp& op, const GdnOp::Tensors& t) {
  const Deal deal = deal_for(rank, op);
  Arrangement work(rank, deal);
  auto arguments = inputs_of<GdnForward>(op, t, work);
  arguments.o = work.output(t.o);
  arguments.ht = t.ht;
  work.fetch();
  if (deal == Deal::contiguous) {
    pass_states_forward(rank, work.shards(), arguments);
  } else {
    run_own_heads(rank, work, &Kernels::gdn_forward, arguments, &GdnForward::ht);
  }
  work.deliver();
}

void backward(Rank& rank, const GdnOp& op, const GdnOp::Tensors& t) {
  const Deal deal = deal_for(rank, op);
  Arrangement work(rank, deal);
  auto arguments = inputs_of<GdnBackward>(op, t, work);
  arguments.d_o = work.input(t.d_o);
  arguments.dht = t.dht;
  arguments.dq = work.output(t.dq);
  arguments.dk = work.output(t.dk);
  arguments.dv = work.output(t.dv);
  arguments.dg = work.output(t.dg);
  arguments.dbeta = work.output(t.dbeta);
  arguments.dh0 = t.dh0;
  arguments.deterministic = op.deterministic;
  work.fetch();
  if (deal == Deal::contiguous) {
    pass_states_backward(rank, work.shards(), arguments);
  } else {
    arguments.dht = own_heads(rank, arguments.dht);
    run_own_heads(rank, work, &Kernels::gdn_backward, arguments, &GdnBackward::dh0);
  }
  work.deliver();
}

}  // namespace seamcheck::optimized::parallel
