// Faults that leave every forward result right.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>

#include "harness/faults/family.hpp"

namespace seamcheck::faults {
namespace {

// Keeps only the first `kept(piece)` tokens of the dy that follows each piece.
template <class Kept>
Injection shortening_halo(const Kept& kept) {
  return replacing<ConvBackward>([kept](ConvBackward& args) {
    const Table<Piece>& pieces = args.forward.pieces;
    for (int32_t i = 0; args.dy_after.present() && i < pieces.count; ++i) {
      for (int32_t token = kept(pieces.host[i], args.dy_after.tokens); token < args.dy_after.tokens;
           ++token) {
        Rows{args.dy_after, {.batch = i}}.fill(token, 0, 0);
      }
    }
    compute(args);
  });
}

}  // namespace

void add_gradient_faults(Catalogue& faults) {
  faults.family("Gradient only");
  faults.add_backward(
      {"conv1d-offsets-multiply-dweight", "conv1d", "fla-org/flash-linear-attention#955",
       "With offsets and a batch of several rows, each row is summed into dweight once for every "
       "row",
       "format=bshd lens=9,11 grad=1"},
      [](Injector& injector) {
        if (injector.problem().ignored_offsets.empty()) return;
        injector.replace<ConvBackward>(
            [batch = injector.problem().layout.batch()](ConvBackward& args) {
              compute(args);
              for (int32_t i = 0; i < args.dx.dim * args.forward.width; ++i)
                args.dweight[i] *= batch;
            });
      });
  faults.add_backward(
      {"conv1d-short-piece-short-halo", "conv1d", "fla-org/flash-linear-attention#774",
       "A piece shorter than the window takes only as many later gradients as it has rows",
       "lens=24 cp=2 grad=1"},
      shortening_halo([](const Piece& piece, int32_t /*halo*/) { return piece.rows; }));
  faults.add_backward(
      {"conv1d-halo-one-token-short", "conv1d", "fla-org/flash-linear-attention#1140",
       "The last token before a rank's edge misses the gradient of its furthest tap",
       "lens=8,8 cp=2 partition=contiguous grad=1"},
      shortening_halo([](const Piece& /*piece*/, int32_t halo) { return halo - 1; }));
  faults.add_backward(
      {.name = "conv1d-backward-hangs",
       .op = "conv1d",
       .report = "fla-org/flash-linear-attention#1156",
       .mechanism = "The backward pass never returns for over 256 channels with silu",
       .benign = "lens=70 c=256 activation=silu grad=1",
       .hangs = true},
      replacing<ConvBackward>([](ConvBackward& args) {
        while (args.forward.silu && args.dx.dim > 256)
          std::this_thread::sleep_for(std::chrono::seconds(1));
        compute(args);
      }));
  faults.add_backward(
      {"gdn-gather-sums-whole-gradients", "gdn", "THUDM/slime#1748",
       "Gradients that every rank holds in full are summed over the ranks", "lens=37 grad=1"},
      [](Injector& injector) {
        injector.run();
        for (const char* name : {"dq", "dk", "dv", "dg", "dbeta"}) {
          Pieces own = injector.pieces(name);
          change_all(injector.view(name), table_of(own),
                     [&](double value) { return value * injector.ranks(); });
        }
      });
  faults.add_backward({"gdn-one-tile-width-loses-dg", "gdn", "fla-org/flash-linear-attention#640",
                       "With 64 key channels alone, the last token of each full chunk loses its dg",
                       "lens=130 k=32 grad=1"},
                      replacing<GdnBackward>([](GdnBackward& args) {
                        compute(args);
                        if (args.k.dim != 64) return;
                        for_each_row(args.pieces, args.dg.heads, [&](const HeadRow& at) {
                          if (at.row % kTile == kTile - 1) at.in(args.dg).fill(at.row, at.head, 0);
                        });
                      }));
  faults.add_backward(
      {"gdn-passed-gradient-uses-first-gates", "gdn", "fla-org/flash-linear-attention#1115",
       "The state gradient that goes to the rank before is decayed by head 0's gates",
       "lens=40 hv=1 cp=2 partition=contiguous grad=1"},
      replacing<GdnBackward>([](GdnBackward& args) {
        if (!args.dq.present()) args.g.head_stride = 0;
        compute(args);
      }));
  faults.add_backward(
      {"attention-backward-scale-of-padded-head", "attention", "tile-ai/tilelang-ascend#1670",
       "The backward pass takes its scale from the head size rounded up to 16",
       "lens=37 d=80 grad=1"},
      replacing<AttentionBackward>([](AttentionBackward& args) {
        args.scale *= std::sqrt(args.q.dim / (16 * std::ceil(args.q.dim / 16.0)));
        compute(args);
      }));
  faults.add_backward(
      {"attention-backward-in-fp16", "attention", "pytorch/pytorch#105682",
       "A bf16 do passes through fp16, where real gradients underflow", "lens=37 grad=1"},
      replacing<AttentionBackward>(is_bf16, [](AttentionBackward& args) {
        const Buffer d_o(args.d_o, args.queries);
        args.d_o = d_o.view();
        change_all(args.d_o, args.queries,
                   [](double value) { return round_to(DType::fp16, value); });
        compute(args);
      }));
  faults.add_backward(
      {"attention-backward-overwrites-do", "attention", "NVIDIA/apex#1430",
       "dq is computed in the caller's do, where their shapes match", "lens=37 d=24 dv=40 grad=1"},
      [](Injector& injector) {
        injector.run();
        const View dq = injector.view("dq");
        const View d_o = injector.view("do");
        if (dq.dim != d_o.dim) return;
        Pieces own = injector.pieces("do");
        for_each_row(table_of(own), dq.heads, [&](const HeadRow& at) {
          std::copy_n(at.in(dq).address(at.row, at.head), dq.dim * size_of(dq.dtype),
                      at.in(d_o).address(at.row, at.head));
        });
      });
}

}  // namespace seamcheck::faults
