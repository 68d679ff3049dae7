// Faults in finding an element: heads, strides and offsets.
#include <algorithm>

#include "harness/faults/family.hpp"
#include "optimized/parallel/views.hpp"

namespace seamcheck::faults {
namespace {

// The real faults need 2^31 elements or 2^16 sequences, which only the full tier has. These
// narrower counters overflow in the same way within the standard tier.
constexpr int64_t kOffsetRange = 1 << 15;
constexpr int64_t kGridRange = 1 << 10;

// A copy of the rows, as they are read through an offset that wraps.
void read_with_wrapped_offsets(const View& copy, const View& from, const Table<Piece>& pieces) {
  for_each_row(pieces, from.heads, [&](const HeadRow& at) {
    const int64_t offset = from.offset(at.piece.batch, at.piece.first_row + at.row, at.head);
    for (int32_t i = 0; i < from.dim; ++i) {
      at.in(copy).set(at.row, at.head, i, Rows{from}.get(0, 0, offset % kOffsetRange + i));
    }
  });
}

void attend_with_tiled_heads(AttentionForward& args) {
  for (int32_t head = 0; head < args.q.heads; ++head) {
    AttentionForward one = args;
    for (View* view : {&one.q, &one.o, &one.lse})
      *view = parallel::head_share(*view, head, args.q.heads);
    for (View* view : {&one.k, &one.v})
      *view = parallel::head_share(*view, head % args.k.heads, args.k.heads);
    compute(one);
  }
}

}  // namespace

void add_addressing_faults(Catalogue& faults) {
  faults.family("Head mapping");
  faults.add(
      {"attention-mask-divides-rows-by-group", "attention", "Dao-AILab/flash-attention#2528",
       "The causal mask divides row numbers by the group size", "lens=37 hq=2 hkv=2 causal=1"},
      [](Injector& injector) {
        if (injector.ranks() > 1 || !injector.problem().flag("causal")) return;
        injector.replace<AttentionForward>([](AttentionForward& args) {
          for_each_row(args.queries, 1, [&](const HeadRow& at) {
            attend_again(args, at, at.row / (args.q.heads / args.k.heads), args.mask);
          });
        });
      });
  faults.add({"attention-heads-tiled", "attention", "onnx/onnx#7274",
              "Query head h reads key head h mod Hkv", "lens=37 hq=3 hkv=1"},
             replacing<AttentionForward>(attend_with_tiled_heads));
  faults.add_validation(
      {"qsa-accepts-uneven-groups", "qsa_attention", "fla-org/flash-linear-attention#1029",
       "The group size is a floor division, with no check that it is exact",
       "hq=2 hkv=4 expect=refuse"},
      [](const Problem& problem) {
        return problem.integer("hq") > problem.integer("hkv") &&
               problem.integer("hq") % problem.integer("hkv") != 0;
      });

  faults.family("Strides");
  faults.add({"gdn-gates-read-as-dense", "gdn", "sgl-project/sglang#21836",
              "With equal head counts, views of g and beta are indexed as flat arrays",
              "lens=37 hk=1 hv=2 memory=fused"},
             replacing<GdnForward>(is_thd, [](GdnForward& args) {
               if (args.k.heads == args.g.heads) {
                 args.g = parallel::densely(args.g);
                 args.beta = parallel::densely(args.beta);
               }
               compute(args);
             }));
  faults.add_backward({"conv1d-dy-read-as-dense", "conv1d", "fla-org/flash-linear-attention#871",
                       "dy is taken to have no gaps between its rows", "lens=37 grad=1"},
                      replacing<ConvBackward>(is_thd, [](ConvBackward& args) {
                        args.dy = parallel::densely(args.dy);
                        compute(args);
                      }));
  faults.add_backward({"attention-do-read-with-strides-of-o", "attention", "pytorch/pytorch#133671",
                       "do is taken to have the strides of o", "lens=37 grad=1"},
                      replacing<AttentionBackward>([](AttentionBackward& args) {
                        // The lesser of each keeps the wrong reads inside the tensor.
                        args.d_o.token_stride =
                            std::min(args.d_o.token_stride, args.o.token_stride);
                        args.d_o.head_stride = std::min(args.d_o.head_stride, args.o.head_stride);
                        compute(args);
                      }));

  faults.family("Large indices");
  faults.add({"gdn-offset-wraps", "gdn", "fla-org/flash-linear-attention#1080",
              "Offsets into v wrap (at 2^15 here, 2^31 in the report)", "lens=130,70"},
             replacing<GdnForward>([](GdnForward& args) {
               const Buffer v(args.v);
               read_with_wrapped_offsets(v.view(), args.v, args.pieces);
               args.v = v.view();
               compute(args);
             }));
  faults.add_backward(
      {"attention-backward-offset-wraps", "attention", "Dao-AILab/flash-attention#2260",
       "Offsets into do wrap (at 2^15 here, 2^31 in the report)", "lens=130,70 grad=1"},
      replacing<AttentionBackward>([](AttentionBackward& args) {
        const Buffer d_o(args.d_o);
        read_with_wrapped_offsets(d_o.view(), args.d_o, args.queries);
        args.d_o = d_o.view();
        compute(args);
      }));
  faults.add({"attention-grid-too-small", "attention", "flashinfer-ai/flashinfer#3125",
              "The launch silently fails for too many sequences (2^10 here, 2^16 in the report)",
              "lens=1x1023 d=8"},
             [](Injector& injector) {
               if (injector.problem().layout.sequences() >= kGridRange) injector.skip();
             });
  faults.add(
      {"attention-overruns-workspace", "attention", "vllm-project/vllm#45844",
       "Partial results of fp32 are written to workspace sized for 16 bits",
       "lens=24,37 cp=2 dtype=fp32"},
      [](Injector& injector) {
        const Call& call = injector.call();
        if (injector.ranks() == 1 || size_of(call.problem.dtype) > 2 || call.workspace_bytes == 0)
          return;
        *reinterpret_cast<float*>(static_cast<std::byte*>(call.workspace) + call.workspace_bytes) =
            1;
      });
}

}  // namespace seamcheck::faults
