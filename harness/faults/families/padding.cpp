// Faults in what is not there: empty sequences, idle ranks and padding.
#include <algorithm>

#include "harness/faults/family.hpp"

namespace seamcheck::faults {
namespace {

Injection leaving_tail_unwritten(std::vector<std::string> outputs) {
  return [outputs = std::move(outputs)](Injector& injector) {
    const int64_t tail = injector.problem().layout.sequences();
    injector.run_without_writing(
        outputs, [=](int64_t sequence, int64_t /*position*/) { return sequence == tail; });
  };
}

// Picks the rows of sequences whose length in `layout` is 0.
auto where_empty(const Layout& layout) {
  return [&layout](int64_t sequence, int64_t /*position*/) {
    return sequence < layout.sequences() && layout.lengths[sequence] == 0;
  };
}

// The last tile of the last sequence is loaded whole, and its weights of 0 do not cancel NaN.
void multiply_slack_by_zero(AttentionForward& args) {
  compute(args);
  for_each_row(args.queries, args.q.heads, [&](const HeadRow& at) {
    const Rows v{args.v, args.keys.host[at.entry]};
    const int32_t end = v.piece.rows;
    if (at.entry + 1 < args.keys.count || end % kTile == 0 ||
        v.piece.first_row + end == args.v.tokens)
      return;
    const double slack = v.get(end, at.head / (args.q.heads / args.v.heads));
    at.in(args.o).change(at.row, at.head, [=](double o) { return o + 0 * slack; });
  });
}

}  // namespace

void add_padding_faults(Catalogue& faults) {
  faults.family("Empty sequences");
  faults.add_backward(
      {"attention-no-queries-no-key-gradients", "attention", "Dao-AILab/flash-attention#2421",
       "dk and dv are not written for a sequence that has keys but no queries",
       "lens=3,5 lens_k=9,0 grad=1"},
      [](Injector& injector) {
        const Problem& problem = injector.problem();
        if (problem.key_layout)
          injector.run_without_writing({"dk", "dv"}, where_empty(problem.layout));
      });
  faults.add(
      {"attention-no-keys-no-output", "attention", "NVIDIA/cudnn-frontend#943",
       "o is not written for a sequence that has queries but no keys", "lens=0,5 lens_k=9,1"},
      [](Injector& injector) {
        const Problem& problem = injector.problem();
        if (problem.key_layout) injector.run_without_writing({"o"}, where_empty(problem.keys()));
      });
  faults.add({"gdn-empty-sequence-loses-state", "gdn", "flashinfer-ai/flashinfer#3536",
              "An empty sequence ends with a state of zeros, not with h0", "lens=1,9 with=h0"},
             replacing<GdnForward>([](GdnForward& args) {
               compute(args);
               for (int32_t i = 0; i < args.pieces.count; ++i) {
                 if (args.pieces.host[i].length > 0) continue;
                 for (int32_t head = 0; head < args.ht.heads; ++head)
                   Rows{args.ht}.fill(i, head, 0);
               }
             }));
  faults.add(
      {"attention-idle-rank-returns-early", "attention", "uccl-project/uccl#940",
       "A rank with no real token skips the exchange that the others wait for", "lens=9,3 cp=4"},
      [](Injector& injector) {
        Pieces own = injector.pieces("q");
        if (injector.problem().layout.tokens() > 0 && table_of(own).rows == 0) injector.skip();
      });

  faults.family("Unwritten or unread padding");
  faults.add({"attention-multiplies-slack-by-zero", "attention", "NVIDIA/cudnn-frontend#624",
              "Rows of v past the last token are loaded and given a weight of 0",
              "lens=9,37 tail=3 poison=large"},
             [](Injector& injector) {
               if (injector.is_thd() && injector.ranks() == 1)
                 injector.replace<AttentionForward>(multiply_slack_by_zero);
             });
  faults.add_backward(
      {"gdn-tail-gradients-unwritten", "gdn", "fla-org/flash-linear-attention#892",
       "Gradient rows past the last offset are never stored", "lens=7,11 padded=8,12 grad=1"},
      leaving_tail_unwritten({"dq", "dk", "dv", "dg", "dbeta"}));
  faults.add_backward(
      {"attention-tail-gradients-unwritten", "attention", "Dao-AILab/flash-attention#2324",
       "Gradient rows past the last offset keep what the buffer held",
       "lens=7,11 padded=8,12 grad=1"},
      leaving_tail_unwritten({"dq", "dk", "dv"}));
  faults.add_backward(
      {"conv1d-weight-gradient-sums-tail", "conv1d", "fla-org/flash-linear-attention#892",
       "The sum for dbias runs over the rows past the last offset too",
       "lens=7,11 padded=8,12 with=bias grad=1"},
      [](Injector& injector) {
        if (injector.problem().layout.tail == 0 || injector.ranks() > 1) return;
        injector.replace<ConvBackward>([](ConvBackward& args) {
          compute(args);
          for (int32_t c = 0; args.dbias != nullptr && c < args.dy.dim; ++c) {
            args.dbias[c] += Rows{args.dy}.get(args.dy.tokens - 1, 0, c);
          }
        });
      });
}

}  // namespace seamcheck::faults
