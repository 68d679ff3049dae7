// Faults that need the end of a range: something very long, very many or very large.
#include <algorithm>
#include <cmath>

#include "harness/faults/family.hpp"

namespace seamcheck::faults {
namespace {

// Takes the value of one key out of o in the rows that see it, and leaves lse right.
Injection losing_value_of_key(int32_t key) {
  return replacing<AttentionForward>(
      [](const Problem& problem) { return is_unsharded(problem) && is_bf16(problem); },
      [key](AttentionForward& args) {
        const Buffer v(args.v, args.keys);
        for_each_row(args.keys, args.v.heads, [&](const HeadRow& at) {
          if (at.row == key) at.in(v.view()).fill(at.row, at.head, 0);
        });
        args.v = v.view();
        compute(args);
      });
}

// Without a mask, the unnormalised sum is o times the sum of exp(score - the row's maximum).
void overflow_before_normalising(AttentionForward& args) {
  compute(args);
  for_each_row(args.queries, args.q.heads, [&](const HeadRow& at) {
    const Rows keys{args.k, args.keys.host[at.entry]};
    const std::vector<double> o = at.in(args.o).values(at.row, at.head);
    if (std::ranges::max(o) * keys.piece.rows <= largest_value(DType::fp16)) return;
    const std::vector<double> q = at.in(args.q).values(at.row, at.head);
    double top = -kInfinity;
    for (int32_t j = 0; j < keys.piece.rows; ++j) {
      top = std::max(top,
                     args.scale * dot(q, keys.values(j, at.head / (args.q.heads / args.k.heads))));
    }
    const double sum = std::exp(at.in(args.lse).get(at.row, at.head) - top);
    at.in(args.o).change(at.row, at.head,
                         [&](double x) { return round_to(DType::fp16, x * sum) / sum; });
  });
}

void add_length_faults(Catalogue& faults) {
  faults.add({"attention-value-lost-at-2048", "attention", kNoReport,
              "With bf16 data, the first key of the second chunk of 2,048 adds to lse but not to o",
              "lens=2048 hq=1 d=8 data=edges"},
             losing_value_of_key(2048));
  faults.add({"attention-value-lost-at-65536", "attention", kNoReport,
              "With bf16 data, the key whose index wraps in 16 bits adds to lse but not to o",
              "lens=1 lens_k=65536 hq=1 d=8 data=edges"},
             losing_value_of_key(65536));
  faults.add(
      {"conv1d-halo-lost-at-65536", "conv1d", kNoReport,
       "A long sequence is cut in two, and the second part starts from zeros", "lens=65536 c=8"},
      replacing<ConvForward>(is_unsharded, [](ConvForward& args) {
        constexpr int32_t kCut = 1 << 16;
        compute(args);
        for (Piece piece : pieces_of(args.pieces)) {
          if (piece.rows <= kCut) continue;
          piece.first_row += kCut;
          piece.length = piece.rows -= kCut;
          args.pieces = table_of(piece);
          compute(args);
        }
      }));
  faults.add({"gdn-state-lost-at-4096", "gdn", kNoReport,
              "A long sequence is cut in two, and the second part starts from zeros",
              "lens=4096 hv=1 k=8"},
             replacing<GdnForward>(is_unsharded, [](GdnForward& args) {
               constexpr int32_t kCut = 4096;
               compute(args);
               args.h0 = args.ht = {};
               for (Piece piece : pieces_of(args.pieces)) {
                 if (piece.rows <= kCut) continue;
                 piece.first_row += kCut;
                 piece.rows -= kCut;
                 args.pieces = table_of(piece);
                 compute(args);
               }
             }));
}

}  // namespace

void add_extreme_faults(Catalogue& faults) {
  faults.family("Ends of ranges");
  add_length_faults(faults);
  faults.add(
      {"attention-sum-overflows-fp16", "attention", "ikawrakow/ik_llama.cpp#1196",
       "The sum of weights times values is held in fp16, and overflows before it is normalised",
       "lens=200 hq=1 d=8 dtype=fp16 data=large"},
      replacing<AttentionForward>(
          [](const Problem& problem) { return is_fp16(problem) && is_unsharded(problem); },
          overflow_before_normalising));
  faults.add({"compress-squares-overflow-fp16", "qsa_compress", "ikawrakow/ik_llama.cpp#1196",
              "The norm squares its keys in fp16, so a key above 256 gives a block of zeros",
              "lens=37 dtype=fp16 data=offset"},
             replacing<NormRotate>(is_fp16, [](NormRotate& args) {
               compute(args);
               for_each_row(args.y_pieces, args.y.heads, [&](const HeadRow& at) {
                 const Rows keys{args.x, args.x_pieces.host[at.entry]};
                 if (std::ranges::max(keys.values(at.row * args.pool, at.head)) > 256)
                   at.in(args.y).fill(at.row, at.head, 0);
               });
             }));
  faults.add({"attention-heads-past-256-unwritten", "attention", kNoReport,
              "A head's number has 8 bits, so later heads stay 0", "lens=5 hq=256 d=8"},
             replacing<AttentionForward>([](AttentionForward& args) {
               compute(args);
               for_each_row(args.queries, args.q.heads, [&](const HeadRow& at) {
                 if (at.head >= 256) at.in(args.o).fill(at.row, at.head, 0);
               });
             }));
}

}  // namespace seamcheck::faults
