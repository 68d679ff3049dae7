// Dense attention. Gathering the keys and the all-to-all are two ways to arrange queries and keys
// for one local kernel; the ring leaves both in place and calls the kernel once for each rank.
#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "optimized/parallel/arrangement.hpp"
#include "optimized/parallel/ops.hpp"
#include "optimized/parallel/ring.hpp"

namespace seamcheck::optimized::parallel {
namespace {

Mask mask_of(const AttentionOp& op) {
  const auto reach = [](int64_t window) {
    return window < 0 ? Mask::kUnbounded : std::min(window, Mask::kUnbounded);
  };
  return {.left = reach(op.window_left),
          .right = op.causal ? 0 : reach(op.window_right),
          .bottom_right = !op.top_left};
}

Scheme scheme_for(const Rank& rank, const AttentionOp& op) {
  if (rank.scheme() == Scheme::all_to_all && op.hkv % rank.ranks() != 0) {
    throw Unsupported(fmt::format(
        "all_to_all cannot share hkv={} key heads among {} ranks; ring and all_gather can run it",
        op.hkv, rank.ranks()));
  }
  return rank.scheme() == Scheme::automatic ? Scheme::ring : rank.scheme();
}

Deal deal_for(Scheme scheme, Axis axis) {
  if (scheme == Scheme::all_to_all) return Deal::by_head;
  return scheme == Scheme::all_gather && axis == Axis::key ? Deal::gathered : Deal::in_place;
}

template <class Arguments>
struct Attention {
  Attention(Rank& rank, const AttentionOp& op, const AttentionOp::Tensors& t)
      : rank(rank),
        scheme(scheme_for(rank, op)),
        queries(rank, deal_for(scheme, Axis::query), Axis::query),
        keys(rank, deal_for(scheme, Axis::key), Axis::key),
        ranges(rank, scheme == Scheme::all_to_all ? Deal::gathered : Deal::in_place),
        arguments{.q = queries.input(t.q),
                  .k = keys.input(t.k),
                  .v = keys.input(t.v),
                  .queries = queries.table(),
                  .keys = keys.table(),
                  .mask = mask_of(op),
                  .scale = static_cast<float>(op.scale.value_or(1)),
                  .softcap = softcap_of(op.softcap),
                  .key_range = ranges.input(t.key_range)} {}

  void run(Kernel<Arguments> Kernels::*kernel, void (*ring)(Rank&, const Arguments&)) {
    if (scheme == Scheme::ring && rank.ranks() > 1) {
      ring(rank, arguments);
      return;
    }
    queries.fetch();
    keys.fetch();
    ranges.fetch();
    rank.launch(kernel, arguments);
    queries.deliver();
    keys.deliver();
  }

  Rank& rank;
  Scheme scheme;
  Arrangement queries, keys;
  Arrangement ranges;  // They lie as the queries do, but have no heads to share out.
  Arguments arguments;
};

}  // namespace

// Both the cap and its inverse must be finite in fp32. Past these ends it changes no result.
float softcap_of(double option) {
  return option == 0 ? 0 : static_cast<float>(std::clamp(option, 1e-30, 1e30));
}

// Whatever the scheme, each rank sums over the queries of its own shard.
void differentiate_sinks(Rank& rank, SinkGradient arguments, const View& sinks,
                         const View& dsinks) {
  if (!dsinks.present()) return;
  Totals totals(rank);
  arguments.queries = rank.pieces();
  arguments.sinks = rank.weights(sinks);
  arguments.dsinks = totals.part_of(dsinks);
  rank.launch(&Kernels::sink_gradient, arguments);
  totals.add_up();
}

void forward(Rank& rank, const AttentionOp& op, const AttentionOp::Tensors& t) {
  Attention<AttentionForward> pass(rank, op, t);
  pass.arguments.o = pass.queries.output(t.o);
  pass.arguments.lse = pass.queries.output(t.lse);
  const bool by_head = pass.scheme == Scheme::all_to_all;
  pass.arguments.sinks = rank.weights(
      by_head ? head_share(as_scalars(t.sinks), rank.number(), rank.ranks()) : t.sinks);
  pass.run(&Kernels::attention_forward, ring_forward);
}

void backward(Rank& rank, const AttentionOp& op, const AttentionOp::Tensors& t) {
  Attention<AttentionBackward> pass(rank, op, t);
  pass.arguments.o = pass.queries.input(t.o);
  pass.arguments.lse = pass.queries.input(t.lse);
  pass.arguments.d_o = pass.queries.input(t.d_o);
  pass.arguments.dq = pass.queries.output(t.dq);
  pass.arguments.dk = pass.keys.output(t.dk);
  pass.arguments.dv = pass.keys.output(t.dv);
  pass.arguments.deterministic = op.deterministic;
  pass.run(&Kernels::attention_backward, ring_backward);
  differentiate_sinks(rank, {t.o, t.lse, t.d_o}, t.sinks, t.dsinks);
}

}  // namespace seamcheck::optimized::parallel
