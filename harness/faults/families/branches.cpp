// Faults on a path that only one small size, one combination or one special value takes.
#include <algorithm>

#include "harness/faults/family.hpp"

namespace seamcheck::faults {
namespace {

// dq is right, but only the slots that lie within the keys send gradients to k and v.
void take_column_for_key(SparseAttentionBackward& args) {
  compute(args);
  SparseAttentionForward& forward = args.forward;
  const int32_t slots =
      (forward.k.batch * forward.k.tokens + forward.block_size - 1) / forward.block_size;
  if (forward.blocks.dim <= slots) return;
  const Buffer dq(args.dq);
  args.dq = dq.view();
  forward.blocks.dim = std::max(slots, 1);
  compute(args);
}

}  // namespace

void add_branch_faults(Catalogue& faults) {
  faults.family("Small sizes and special values");
  faults.add_backward(
      {"qsa-index-column-taken-for-key", "qsa_attention", "NVIDIA/cudnn-frontend#298",
       "An id's column in the list, and not its value, is checked against the number of keys",
       "lens=64 topk=512 grad=1"},
      replacing<SparseAttentionBackward>(is_unsharded, take_column_for_key));
  faults.add(
      {"attention-six-queries-drop-the-last", "attention", kNoReport,
       "The kernel for exactly 6 queries on many keys leaves the last one 0", "lens=7 lens_k=277"},
      replacing<AttentionForward>(
          [](const Problem& problem) {
            return std::ranges::max(problem.layout.lengths) == 6 &&
                   std::ranges::max(problem.keys().lengths) >= 128;
          },
          [](AttentionForward& args) {
            compute(args);
            for_each_row(args.queries, args.q.heads, [&](const HeadRow& at) {
              if (at.row == 5) at.in(args.o).fill(at.row, at.head, 0);
            });
          }));
  faults.add_backward({"gdn-dbeta-divides-by-beta", "gdn", kNoReport,
                       "dbeta is taken from dv / beta, which is NaN for a beta of 0",
                       "lens=70 data=small_beta grad=1"},
                      replacing<GdnBackward>([](GdnBackward& args) {
                        compute(args);
                        if (!args.dbeta.present()) return;
                        for_each_row(args.pieces, args.beta.heads, [&](const HeadRow& at) {
                          if (at.in(args.beta).get(at.row, at.head) == 0)
                            at.in(args.dbeta).fill(at.row, at.head, kNan);
                        });
                      }));
  faults.add({"conv1d-zero-row-taken-for-padding", "conv1d", kNoReport,
              "A token whose channels are all 0 is taken for padding, and gets 0", "lens=70 c=8"},
             replacing<ConvForward>([](ConvForward& args) {
               compute(args);
               for_each_row(args.pieces, 1, [&](const HeadRow& at) {
                 const std::vector<double> x = at.in(args.x).values(at.row, 0);
                 if (x.size() > 1 && dot(x, x) == 0) at.in(args.y).fill(at.row, 0, 0);
               });
             }));
}

}  // namespace seamcheck::faults
