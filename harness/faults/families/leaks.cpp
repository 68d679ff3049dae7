// Faults that let one sequence reach another, or cut one where it does not end.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "harness/faults/family.hpp"
#include "optimized/parallel/views.hpp"

namespace seamcheck::faults {
namespace {

void chain_states(GdnForward& args) {
  Pieces pieces = pieces_of(args.pieces);
  for (int32_t i = 0; i < args.pieces.count; ++i) {
    GdnForward one = only_piece(args, i, pieces[i]);
    if (i > 0) one.h0 = parallel::token_slice(args.ht, i - 1, 1);
    compute(one);
  }
}

void convolve_across_boundaries(ConvForward& args) {
  Pieces joined;
  for (const Piece& piece : pieces_of(args.pieces)) {
    if (joined.empty() || joined.back().first_row + joined.back().rows != piece.first_row) {
      joined.push_back(piece);
    } else {
      joined.back().length = joined.back().rows += piece.rows;
    }
  }
  args.pieces = table_of(joined);
  compute(args);
}

// Runs the recurrence again on each piece that `start` gives a first row, from the given state.
template <class Start>
void rerun_pieces(const GdnForward& args, const View& state, const Start& start) {
  compute(args);
  if (!args.o.present()) return;
  for (int32_t i = 0; i < args.pieces.count; ++i) {
    Piece piece = args.pieces.host[i];
    const int32_t first = start(piece);
    if (first < 0 || first >= piece.rows) continue;
    piece.first_row += first;
    piece.rows -= first;
    GdnForward one = only_piece(args, i, piece);
    one.h0 = state;
    compute(one);
  }
}

// v is quantised under the largest value among the rows that share a scale. The steps are fine
// enough to hide within rounding until one of those rows grows.
template <class Group>
Injection sharing_scales(const Group& group_of) {
  return replacing<AttentionForward>(is_bf16, [group_of](AttentionForward& args) {
    std::map<std::pair<int, int>, double> largest;
    for_each_row(args.keys, args.v.heads, [&](const HeadRow& at) {
      double& scale = largest[group_of(at)];
      for (const double value : at.in(args.v).values(at.row, at.head))
        scale = std::max(scale, std::abs(value));
    });
    const Buffer v(args.v, args.keys);
    for_each_row(args.keys, args.v.heads, [&](const HeadRow& at) {
      const double step = (largest[group_of(at)] + 0x1p-100) * 0x1p-20;
      at.in(v.view()).change(at.row, at.head,
                             [=](double value) { return step * std::round(value / step); });
    });
    args.v = v.view();
    compute(args);
  });
}

}  // namespace

void add_leak_faults(Catalogue& faults) {
  faults.family("State leaks between sequences");
  faults.add({"gdn-state-crosses-sequences", "gdn", "THUDM/slime#1686",
              "Each sequence of a pack starts from the state of the one before", "lens=73 grad=1"},
             replacing<GdnForward>(is_thd, [](GdnForward& args) {
               if (args.h0.present() || !args.o.present()) return compute(args);
               chain_states(args);
             }));
  faults.add({"conv1d-window-crosses-sequences", "conv1d", "NVIDIA-NeMo/Automodel#2147",
              "The window reaches into the sequence before", "lens=7,11 w=1"},
             [](Injector& injector) {
               if (injector.is_thd() && injector.ranks() == 1)
                 injector.replace<ConvForward>(convolve_across_boundaries);
             });
  faults.add({"conv1d-restarts-at-rank-edge", "conv1d", "PrimeIntellect-ai/prime-rl#3002",
              "Each shard starts from zeros, not from the tokens before it",
              "lens=8,8 cp=2 partition=contiguous"},
             replacing<ConvForward>([](ConvForward& args) {
               args.x_before = {};
               compute(args);
             }));
  faults.add({"gdn-state-lost-at-rank-edge", "gdn", "PrimeIntellect-ai/prime-rl#3002",
              "As the convolution in the report, the scan restarts at each shard edge",
              "lens=40,40 cp=2 partition=contiguous"},
             replacing<GdnForward>([](GdnForward& args) {
               rerun_pieces(args, {},
                            [](const Piece& piece) { return piece.first_position > 0 ? 0 : -1; });
             }));
  faults.add({"gdn-obeys-ignored-offsets", "gdn", "radixark/miles#1292",
              "The report's opposite: offsets handed over under bshd reset the state",
              "format=bshd lens=73,40"},
             [](Injector& injector) {
               const std::vector<int64_t>& offsets = injector.problem().ignored_offsets;
               if (offsets.size() < 3) return;
               injector.replace<GdnForward>([cut = offsets[offsets.size() - 2]](GdnForward& args) {
                 rerun_pieces(args, {},
                              [=](const Piece& piece) { return cut - piece.first_position; });
               });
             });
  faults.add({"gdn-one-token-reads-stale-state", "gdn", "vllm-project/vllm#51562",
              "A sequence of one token starts from a slot of workspace that was never cleared",
              "lens=2,0,9"},
             [](Injector& injector) {
               const Call& call = injector.call();
               if (call.workspace_bytes == 0 || call.tensors.contains("h0")) return;
               injector.replace<GdnForward>(
                   [stale = *static_cast<uint8_t*>(call.workspace)](GdnForward& args) {
                     const Buffer slot(parallel::token_slice(args.ht, 0, 1));
                     std::memset(slot.view().data, stale, parallel::bytes_of(slot.view()));
                     rerun_pieces(args, slot.view(),
                                  [](const Piece& piece) { return piece.length == 1 ? 0 : -1; });
                   });
             });
  faults.add({"qsa-blocks-lack-sequence", "qsa_select", "ggml-org/llama.cpp#27941",
              "Blocks are known by position alone, so a sequence is scored on another's",
              "lens=64 topk=3"},
             replacing<SelectBlocks>([](SelectBlocks& args) {
               Pieces candidates = pieces_of(args.candidates);
               for (Piece& piece : candidates) piece.first_row = 0;
               args.candidates = table_of(candidates);
               compute(args);
             }));
  faults.add({"qsa-pack-wide-block-grid", "qsa_attention", "mcore-bridge, QSA wrapper",
              "One block grid is laid over a whole pack", "lens=36,4,71 topk=4"},
             replacing<SparseAttentionForward>(is_thd, [](SparseAttentionForward& args) {
               Pieces queries = pieces_of(args.queries);
               Pieces keys = pieces_of(args.keys);
               for (std::size_t i = 0; i < keys.size(); ++i) {
                 const int32_t phase = keys[i].first_row % args.block_size;
                 keys[i].first_row -= phase;
                 keys[i].rows += phase;
                 queries[i].first_position += phase;
               }
               args.queries = table_of(queries);
               args.keys = table_of(keys);
               compute(args);
             }));
  faults.add(
      {"attention-scale-shared-by-pack", "attention", "NVIDIA/TransformerEngine#3248",
       "v is quantised under one scale for the whole pack, so sequences touch within rounding",
       "lens=37,70"},
      sharing_scales([](const HeadRow& at) { return std::pair(0, at.head); }));
  faults.add({"attention-scale-sees-future", "attention", "NVIDIA/TransformerEngine#3248",
              "v is quantised under one scale for 32 tokens, so later tokens reach earlier ones "
              "within rounding",
              "lens=37,70 causal=1"},
             sharing_scales([](const HeadRow& at) { return std::pair(at.entry, at.row / 32); }));
}

}  // namespace seamcheck::faults
