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

Mask mask_of(const Problem& problem) {
  const auto reach = [&](const std::string& name) {
    const int64_t window = problem.integer(name);
    return window < 0 ? Mask::kUnbounded : std::min(window, Mask::kUnbounded);
  };
  return {.left = reach("window_left"),
          .right = problem.flag("causal") ? 0 : reach("window_right"),
          .bottom_right = problem.word("align") == "bottom_right"};
}

Deal deal_for(Scheme scheme, Axis axis) {
  if (scheme == Scheme::all_to_all) return Deal::by_head;
  return scheme == Scheme::all_gather && axis == Axis::key ? Deal::gathered : Deal::in_place;
}

template <class Arguments>
struct Attention {
  explicit Attention(Rank& rank)
      : rank(rank),
        scheme(attention_scheme(rank.problem())),
        queries(rank, deal_for(scheme, Axis::query), Axis::query),
        keys(rank, deal_for(scheme, Axis::key), Axis::key),
        arguments{.q = queries.input(rank.view("q")),
                  .k = keys.input(rank.view("k")),
                  .v = keys.input(rank.view("v")),
                  .queries = queries.table(),
                  .keys = keys.table(),
                  .mask = mask_of(rank.problem()),
                  .scale = static_cast<float>(rank.problem().real("scale"))} {}

  void run(Kernel<Arguments> Kernels::*kernel, void (*ring)(Rank&, const Arguments&)) {
    if (scheme == Scheme::ring && rank.ranks() > 1) {
      ring(rank, arguments);
      return;
    }
    queries.fetch();
    keys.fetch();
    rank.launch(kernel, arguments);
    queries.deliver();
    keys.deliver();
  }

  Rank& rank;
  Scheme scheme;
  Arrangement queries, keys;
  Arguments arguments;
};

}  // namespace

Scheme attention_scheme(const Problem& problem) {
  const int ranks = problem.sharding.ranks();
  if (problem.scheme == Scheme::all_to_all && problem.integer("hkv") % ranks != 0) {
    throw Unsupported(fmt::format(
        "all_to_all cannot share hkv={} key heads among {} ranks; ring and all_gather can run it",
        problem.integer("hkv"), ranks));
  }
  return problem.scheme == Scheme::automatic ? Scheme::ring : problem.scheme;
}

void attention_forward(Rank& rank) {
  Attention<AttentionForward> pass(rank);
  pass.arguments.o = pass.queries.output(rank.view("o"));
  pass.arguments.lse = pass.queries.output(rank.scalars("lse"));
  pass.run(&Kernels::attention_forward, ring_forward);
}

void attention_backward(Rank& rank) {
  Attention<AttentionBackward> pass(rank);
  pass.arguments.o = pass.queries.input(rank.view("o"));
  pass.arguments.lse = pass.queries.input(rank.scalars("lse"));
  pass.arguments.d_o = pass.queries.input(rank.view("do"));
  pass.arguments.dq = pass.queries.output(rank.view("dq"));
  pass.arguments.dk = pass.keys.output(rank.view("dk"));
  pass.arguments.dv = pass.keys.output(rank.view("dv"));
  pass.arguments.deterministic = rank.problem().deterministic;
  pass.run(&Kernels::attention_backward, ring_backward);
}

}  // namespace seamcheck::optimized::parallel
