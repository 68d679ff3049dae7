// Faults in what attention does to its logits: the sink beside them, and the cap on them.
#include <cmath>

#include "harness/faults/family.hpp"

namespace seamcheck::faults {
namespace {

// Lets the sink into a finished row once more.
void add_sink(const AttentionForward& args, const HeadRow& at, double sink) {
  const double lse = at.in(args.lse).get(at.row, at.head);
  const double top = std::max(lse, sink);
  const double both = top + std::log(std::exp(lse - top) + std::exp(sink - top));
  at.in(args.o).change(at.row, at.head, [=](double o) { return std::exp(lse - both) * o; });
  at.in(args.lse).fill(at.row, at.head, both);
}

void add_sink_at_each_step(Injector& injector) {
  if (!injector.call().tensors.contains("sinks")) return;
  const auto* sinks = static_cast<const float*>(injector.call().tensors.at("sinks").data);
  injector.replace<AttentionForward>([sinks](AttentionForward& args) {
    compute(args);
    if (!args.merge) return;
    for_each_row(args.queries, args.q.heads,
                 [&](const HeadRow& at) { add_sink(args, at, sinks[at.head]); });
  });
}

// The keys are split after the first tile.
void add_sink_in_empty_split(AttentionForward& args) {
  compute(args);
  if (args.sinks == nullptr) return;
  for_each_row(args.queries, args.q.heads, [&](const HeadRow& at) {
    const RowRange seen = args.mask.keys_of(at.piece, at.row, args.keys.host[at.entry]);
    if (seen.begin >= kTile && seen.end > seen.begin) add_sink(args, at, args.sinks[at.head]);
  });
}

template <class Forward>
void change_sinks(Forward& args, const Rows::Change& change) {
  if (args.sinks == nullptr) return compute(args);
  std::vector<float> sinks(args.sinks, args.sinks + args.q.heads);
  for (float& sink : sinks) sink = static_cast<float>(change(sink));
  args.sinks = sinks.data();
  compute(args);
}

// The backward pass of one query and head, with the capped weights but without the cap's slope.
// The gradients are fp32, and are added to.
void differentiate_without_slope(const AttentionBackward& args, const HeadRow& at) {
  const Piece& keys = args.keys.host[at.entry];
  const int32_t key_head = at.head / (args.q.heads / args.k.heads);
  const std::vector<double> q = at.in(args.q).values(at.row, at.head);
  const std::vector<double> d_o = at.in(args.d_o).values(at.row, at.head);
  const double delta = dot(d_o, at.in(args.o).values(at.row, at.head));
  const double lse = at.in(args.lse).get(at.row, at.head);
  const RowRange seen = args.mask.keys_of(at.piece, at.row, keys);
  for (int32_t j = seen.begin; j < seen.end; ++j) {
    const std::vector<double> k = Rows{args.k, keys}.values(j, key_head);
    const double score = args.softcap * std::tanh(args.scale * dot(q, k) / args.softcap);
    const double d_score = args.scale * std::exp(score - lse) *
                           (dot(d_o, Rows{args.v, keys}.values(j, key_head)) - delta);
    auto* dq = reinterpret_cast<float*>(at.in(args.dq).address(at.row, at.head));
    auto* dk = reinterpret_cast<float*>(Rows{args.dk, keys}.address(j, key_head));
    for (int32_t i = 0; i < args.q.dim; ++i) {
      dq[i] += static_cast<float>(d_score * k[i]);
      dk[i] += static_cast<float>(d_score * q[i]);
    }
  }
}

void drop_softcap_slope(AttentionBackward& args) {
  compute(args);
  if (args.softcap == 0 || args.key_range.present()) return;
  const Buffer dq(args.dq);
  const Buffer dk(args.dk);
  AttentionBackward wide = args;
  wide.dq = dq.view();
  wide.dk = dk.view();
  for_each_row(args.queries, args.q.heads,
               [&](const HeadRow& at) { differentiate_without_slope(wide, at); });
  copy_rows(wide.dq, args.dq, args.queries);
  copy_rows(wide.dk, args.dk, args.keys);
}

}  // namespace

void add_logit_faults(Catalogue& faults) {
  faults.family("Sinks and softcap");
  faults.add(
      {"sink-counted-once-per-rank", "attention", kNoReport, "Every step of the ring adds the sink",
       "lens=8,12 with=sinks cp=2 scheme=all_gather"},
      add_sink_at_each_step);
  faults.add({"sink-added-by-empty-split", "attention", "ROCm/rocm-libraries#12227",
              "An empty first split of the keys and the first split with work both add the sink",
              "lens=130 with=sinks causal=1"},
             replacing<AttentionForward>(is_unsharded, add_sink_in_empty_split));
  faults.add({"sink-is-scaled", "attention", kNoReport,
              "The sink is multiplied by the scale, as a score is", "lens=9 with=sinks scale=1"},
             replacing<AttentionForward>([](AttentionForward& args) {
               change_sinks(args, [&](double sink) { return args.scale * sink; });
             }));
  faults.add({"sink-is-capped", "attention", kNoReport,
              "The sink passes through the softcap, as a score does", "lens=9 with=sinks"},
             replacing<AttentionForward>([](AttentionForward& args) {
               const double cap = args.softcap;
               change_sinks(args,
                            [=](double u) { return cap == 0 ? u : cap * std::tanh(u / cap); });
             }));
  faults.add_backward(
      {"sink-dropped-in-backward", "attention", kNoReport,
       "The backward pass normalises its weights without the sink", "lens=9 softcap=2 grad=1"},
      replacing<AttentionBackward>(is_unsharded, [](AttentionBackward& args) {
        const Buffer o(args.o);
        const Buffer lse(args.lse);
        compute(AttentionForward{args.q, args.k, args.v, o.view(), lse.view(), args.queries,
                                 args.keys, args.mask, args.scale, false, args.softcap,
                                 args.key_range});
        args.lse = lse.view();
        compute(args);
      }));
  faults.add_backward({"sink-gradient-of-one-rank", "attention", kNoReport,
                       "dsinks is not summed over the ranks, and has only the first one's part",
                       "lens=9 with=sinks grad=1"},
                      [](Injector& injector) {
                        if (injector.call().rank == 0) return;
                        injector.replace<SinkGradient>([](SinkGradient& args) {
                          args.queries = {};
                          compute(args);
                        });
                      });
  faults.add(
      {"qsa-sink-dropped", "qsa_attention", kNoReport,
       "The sparse kernel takes the sinks, and leaves them out", "lens=37 topk=3 softcap=2"},
      altering<SparseAttentionForward>([](SparseAttentionForward& args) { args.sinks = nullptr; }));
  const auto drop_softcap = [](Injector& injector) { injector.problem().set("softcap", "0"); };
  faults.add({"softcap-dropped", "attention", "sgl-project/sglang#33915",
              "The softcap is given to the call, but only the plan reads it", "lens=9 with=sinks"},
             drop_softcap);
  faults.add(
      {"qsa-softcap-dropped", "qsa_attention", "sgl-project/sglang#33915",
       "The sparse kernel takes the softcap, and leaves it out", "lens=37 topk=3 with=sinks"},
      drop_softcap);
  faults.add({"softcap-before-scale", "attention", kNoReport,
              "The raw product is capped, and then scaled", "lens=9 softcap=2 scale=1"},
             [](Injector& injector) {
               Problem& problem = injector.problem();
               problem.parameters["softcap"] =
                   problem.real("softcap") * std::abs(problem.real("scale"));
             });
  faults.add_backward({"softcap-missing-from-gradient", "attention", kNoReport,
                       "The backward pass has the capped weights, but not the slope of the tanh",
                       "lens=9 softcap=1e4 grad=1"},
                      replacing<AttentionBackward>(is_unsharded, drop_softcap_slope));
}

}  // namespace seamcheck::faults
