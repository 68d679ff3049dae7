// Faults in the range of the softmax, and in merging its partial results.
#include <algorithm>
#include <cmath>

#include "harness/faults/family.hpp"

namespace seamcheck::faults {
namespace {

struct Merge {
  float lse;
  float earlier_weight;
  float later_weight;
};

// A sound merge, for powers of `base`.
Merge merge_in_base(float base, float earlier, float later) {
  const float top = std::max(earlier, later);
  if (top == -kInfinity) return {top, 0, 0};
  const float a = std::pow(base, earlier - top);
  const float b = std::pow(base, later - top);
  return {top + std::log(a + b) / std::log(base), a / (a + b), b / (a + b)};
}

// Each ring step is computed apart, and joins the earlier ones by `rule(earlier lse, later lse)`.
Injection merging_by(Merge (*rule)(float, float)) {
  return replacing<AttentionForward>([rule](AttentionForward& args) {
    if (!args.merge) return compute(args);
    const Buffer o(args.o);
    const Buffer lse(args.lse);
    AttentionForward step = args;
    step.o = o.view();
    step.lse = lse.view();
    step.merge = false;
    compute(step);
    for_each_row(args.queries, args.q.heads, [&](const HeadRow& at) {
      const Merge merge =
          rule(at.in(args.lse).get(at.row, at.head), at.in(step.lse).get(at.row, at.head));
      const std::vector<double> later = at.in(step.o).values(at.row, at.head);
      int i = 0;
      at.in(args.o).change(at.row, at.head, [&](double earlier) {
        return merge.earlier_weight * earlier + merge.later_weight * later[i++];
      });
      at.in(args.lse).fill(at.row, at.head, merge.lse);
    });
  });
}

// Sets the output rows whose lse is `chosen`.
template <class Arguments, class Chosen>
void overwrite_rows(const Arguments& args, double value, const Chosen& chosen) {
  compute(args);
  for_each_row(args.queries, args.q.heads, [&](const HeadRow& at) {
    if (chosen(at, at.in(args.lse).get(at.row, at.head)))
      at.in(args.o).fill(at.row, at.head, value);
  });
}

}  // namespace

void add_softmax_faults(Catalogue& faults) {
  faults.family("Merging partial results");
  faults.add(
      {"merge-of-two-empty-parts", "attention", "vllm-project/vllm#39148",
       "Keys are split in two, and merging two empty parts gives NaN", "lens=9 lens_k=20 causal=1"},
      replacing<AttentionForward>([](AttentionForward& args) {
        overwrite_rows(args, kNan, [&](const HeadRow& at, double lse) {
          return lse == -kInfinity && args.keys.host[at.entry].rows > 1;
        });
      }));
  faults.add({"merge-empty-part-has-infinite-lse", "attention", "Dao-AILab/flash-attention#978",
              "A ring step in which a row sees no key reports +inf for its lse", "lens=24,40 cp=2"},
             merging_by([](float earlier, float later) {
               return merge_in_base(std::exp(1.0F), earlier,
                                    later == -kInfinity ? kInfinity : later);
             }));
  faults.add(
      {"merge-in-base-two", "attention", "sgl-project/sglang#33064",
       "Natural logarithms are merged with powers of two", "lens=24,40 cp=2 scheme=all_gather"},
      merging_by([](float earlier, float later) { return merge_in_base(2, earlier, later); }));
  faults.add({"merge-overflows", "attention", "jzhang38/EasyContext#14",
              "The merge exponentiates a raw difference, which overflows past 88",
              "lens=24,37 cp=4 causal=1"},
             merging_by([](float earlier, float later) {
               Merge merge = merge_in_base(std::exp(1.0F), earlier, later);
               if (earlier > -kInfinity)
                 merge.lse = earlier + std::log1p(std::exp(later - earlier));
               return merge;
             }));
  faults.add({"ring-accumulates-in-bf16", "attention", "zhuzilin/ring-flash-attention#42",
              "The ring's running output is kept in bf16 whatever the dtype, without declaring so",
              "lens=24,37 cp=2 dtype=bf16"},
             replacing<AttentionForward>([](AttentionForward& args) {
               compute(args);
               if (args.merge)
                 change_all(args.o, args.queries,
                            [](double o) { return round_to(DType::bf16, o); });
             }));

  faults.family("Range of the softmax");
  faults.add({"attention-maximum-starts-finite", "attention", "flashinfer-ai/flashinfer#4267",
              "The running maximum starts at -50,000, so a row of lower raw scores gives zeros",
              "lens=37 data=sunken"},
             replacing<AttentionForward>([](AttentionForward& args) {
               overwrite_rows(args, 0, [&](const HeadRow& /*at*/, double lse) {
                 return lse < -5e4 * args.scale - 88;
               });
             }));
  faults.add({"attention-maximum-includes-padding", "attention", "flashinfer-ai/flashinfer#5090",
              "Padding past the last key gets no weight but enters the maximum, which ignores NaN",
              "lens=37 padded=40 poison=nan"},
             [](Injector& injector) {
               if (injector.ranks() > 1) return;
               injector.replace<AttentionForward>([padded = injector.problem().keys().padded](
                                                      AttentionForward& args) {
                 overwrite_rows(args, kNan, [&](const HeadRow& at, double lse) {
                   const Rows keys{args.k, args.keys.host[at.entry]};
                   if (keys.piece.rows % kTile == 0 || keys.piece.rows == padded[at.entry])
                     return false;
                   const std::vector<double> key =
                       keys.values(keys.piece.rows, at.head / (args.q.heads / args.k.heads));
                   return args.scale * dot(at.in(args.q).values(at.row, at.head), key) - lse > 104;
                 });
               });
             });
  faults.add({"qsa-row-of-fillers-divides-by-zero", "qsa_attention", "radixark/miles#2079",
              "A row with only -1 and no tail divides zero by zero", "lens=37 topk=3"},
             replacing<SparseAttentionForward>([](SparseAttentionForward& args) {
               overwrite_rows(args, kNan,
                              [](const HeadRow& /*at*/, double lse) { return lse == -kInfinity; });
             }));
}

}  // namespace seamcheck::faults
