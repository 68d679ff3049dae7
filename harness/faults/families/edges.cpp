// Faults of one key or one row at the edge of a tile, and of the filler index -1.
#include <algorithm>
#include <cmath>

#include "harness/faults/family.hpp"

namespace seamcheck::faults {
namespace {

// Keys that fill up the last tile are zeros, so each scores 0 and has a value of 0.
void weigh_filler_keys(AttentionForward& args) {
  compute(args);
  for_each_row(args.queries, args.q.heads, [&](const HeadRow& at) {
    const int32_t keys = args.keys.host[at.entry].rows;
    // With more fillers than a few, any test would notice.
    if (keys % kTile != kTile - 1) return;
    const double lse = at.in(args.lse).get(at.row, at.head);
    const double share = 1 / (1 + std::exp(-lse));
    at.in(args.o).change(at.row, at.head, [=](double o) { return share * o; });
  });
}

void skip_window_edge_tile(AttentionForward& args) {
  compute(args);
  for_each_row(args.queries, 1, [&](const HeadRow& at) {
    const RowRange seen = args.mask.keys_of(at.piece, at.row, args.keys.host[at.entry]);
    if (seen.begin % kTile != kTile - 1 || seen.end - seen.begin < 2) return;
    Mask narrower = args.mask;
    --narrower.left;
    attend_again(args, at, at.piece.position(at.row), narrower);
  });
}

void drop_lone_last_key(AttentionForward& args) {
  compute(args);
  Pieces keys = pieces_of(args.keys);
  for (Piece& piece : keys) {
    if (piece.rows > 8 * kTile && piece.rows % kTile == 1) --piece.rows;
  }
  // Only o is written again, so that lse gives nothing away.
  const Buffer lse(args.lse);
  args.lse = lse.view();
  args.keys = table_of(keys);
  compute(args);
}

bool has_filler(const SparseAttentionForward& args, const HeadRow& at) {
  const std::vector<double> ids = at.in(args.blocks).values(at.row, 0);
  return std::ranges::find(ids, -1) != ids.end();
}

bool starts_tensor(const Piece& keys) { return keys.batch == 0 && keys.first_row == 0; }

}  // namespace

void add_edge_faults(Catalogue& faults) {
  faults.family("Tile tails and filler indices");
  faults.add(
      {"attention-weighs-one-filler-key", "attention", "flashinfer-ai/flashinfer#5090",
       "Without a mask, the zero key that completes a tile of 63 gets weight in o", "lens=64,62"},
      replacing<AttentionForward>(is_unsharded, [](AttentionForward& args) {
        if (args.mask.right != Mask::kUnbounded) return compute(args);
        weigh_filler_keys(args);
      }));
  faults.add({"attention-window-loses-tile-edge-key", "attention", "huggingface/transformers#39408",
              "A window is one key short, but only where that key is the last of its tile",
              "lens=96 causal=1 window_left=33"},
             replacing<AttentionForward>(is_unsharded, skip_window_edge_tile));
  faults.add({"attention-drops-one-of-many-keys", "attention", "pytorch/pytorch#153799",
              "Past 512 keys, a last tile of one key is left out of o", "lens=512,65 hq=1 d=16"},
             replacing<AttentionForward>(is_unsharded, drop_lone_last_key));
  faults.add_backward({"attention-lone-last-query-ignored", "attention", "pytorch/pytorch#153799",
                       "Past 512 causal rows, a last tile of one query adds nothing to dk and dv",
                       "lens=512,65 hq=1 d=16 causal=1 grad=1"},
                      replacing<AttentionBackward>([](AttentionBackward& args) {
                        compute(args);
                        if (args.add || args.mask.right != 0) return;
                        Pieces queries = pieces_of(args.queries);
                        for (Piece& piece : queries) {
                          if (piece.rows > 8 * kTile && piece.rows % kTile == 1) --piece.rows;
                        }
                        args.queries = table_of(queries);
                        compute(args);
                      }));
  faults.add_backward(
      {"qsa-scatters-to-filler-index", "qsa_attention", "Dao-AILab/flash-attention#2755",
       "Loads honour -1, but the gradient's scatter writes just ahead of dk",
       "lens=37 topk=3 cp=2 grad=1"},
      // Only on one rank is the kernel's dk the caller's own tensor.
      replacing<SparseAttentionBackward>(is_unsharded, [](SparseAttentionBackward& args) {
        compute(args);
        const SparseAttentionForward& f = args.forward;
        for_each_row(f.queries, 1, [&](const HeadRow& at) {
          if (!starts_tensor(f.keys.host[at.entry]) || !has_filler(f, at)) return;
          Rows{args.dk}.set(0, 0, -1, at.in(f.q).get(at.row, 0));
        });
      }));
  faults.add({"qsa-loads-from-filler-index", "qsa_attention", "radixark/miles#2079",
              "A slot of -1 fetches the memory just ahead of v, with a weight of 0",
              "lens=37 topk=3 cp=2"},
             replacing<SparseAttentionForward>(is_unsharded, [](SparseAttentionForward& args) {
               compute(args);
               for_each_row(args.queries, 1, [&](const HeadRow& at) {
                 if (!starts_tensor(args.keys.host[at.entry]) || !has_filler(args, at)) return;
                 const double ahead = Rows{args.v}.get(0, 0, -1);
                 at.in(args.o).change(at.row, 0, [=](double o) { return o + 0 * ahead; });
               });
             }));
}

}  // namespace seamcheck::faults
