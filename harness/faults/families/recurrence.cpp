// Faults in the arithmetic of the gated delta rule.
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "harness/faults/family.hpp"

namespace seamcheck::faults {
namespace {

// Adds up `term(at)` along each chunk of each head, and makes o NaN once the sum passes `bound`.
template <class Term>
void overflow_in_chunks(const GdnForward& args, double bound, const Term& term) {
  compute(args);
  std::vector<double> sums(args.o.heads);
  for_each_row(args.pieces, args.o.heads, [&](const HeadRow& at) {
    double& sum = sums[at.head];
    sum = at.row % kTile == 0 ? term(at) : sum + term(at);
    if (sum > bound) at.in(args.o).fill(at.row, at.head, kNan);
  });
}

// How much of the previous token's write this token overwrites.
double overlap_with_previous(const GdnForward& args, const HeadRow& at) {
  if (at.row == 0) return 0;
  const int32_t head = at.head / (args.g.heads / args.k.heads);
  const std::vector<double> key = at.in(args.k).values(at.row, head);
  const std::vector<double> previous = at.in(args.k).values(at.row - 1, head);
  const double lengths =
      args.l2norm ? std::sqrt(dot(key, key) * dot(previous, previous)) + 1e-6 : 1;
  return at.in(args.beta).get(at.row, at.head) * dot(key, previous) / lengths;
}

void normalize_by_mean(const View& rows, const Table<Piece>& pieces) {
  for_each_row(pieces, rows.heads, [&](const HeadRow& at) {
    const std::vector<double> row = at.in(rows).values(at.row, at.head);
    const double length = std::sqrt(dot(row, row) + 1e-6 * rows.dim);
    at.in(rows).change(at.row, at.head, [=](double value) { return value / length; });
  });
}

// Runs a chunk at a time, and rounds the state between them.
void carry_state_in_bf16(GdnForward& args) {
  View like = args.o;
  like.batch = like.tokens = 1;
  like.dim = args.k.dim * args.o.dim;
  for (int32_t entry = 0; entry < args.pieces.count; ++entry) {
    Piece whole = args.pieces.host[entry];
    const GdnForward sequence = only_piece(args, entry, whole);
    const std::array<Buffer, 2> states = {Buffer(like), Buffer(like)};
    GdnForward part = sequence;
    for (int32_t row = 0; row == 0 || row < whole.rows; row += kTile) {
      Piece chunk = whole;
      chunk.first_row += row;
      chunk.rows = std::min(kTile, whole.rows - row);
      part.pieces = table_of(chunk);
      const bool is_last = row + kTile >= whole.rows;
      part.ht = is_last ? sequence.ht : states[row / kTile % 2].view();
      compute(part);
      if (is_last) break;
      for (int32_t head = 0; head < like.heads; ++head) {
        Rows{part.ht}.change(0, head, [](double x) { return round_to(DType::bf16, x); });
      }
      part.h0 = part.ht;
    }
  }
}

}  // namespace

void add_recurrence_faults(Catalogue& faults) {
  faults.family("Gates and keys");
  faults.add(
      {"gdn-inverse-decay-overflows", "gdn", "pytorch/executorch#21417",
       "Decay is factored into an exponential and its inverse, which overflows past 88 in a chunk",
       "lens=130 data=medium"},
      replacing<GdnForward>([](GdnForward& args) {
        overflow_in_chunks(args, 88.7,
                           [&](const HeadRow& at) { return -at.in(args.g).get(at.row, at.head); });
      }));
  faults.add({"gdn-log-gate-taken-as-linear", "gdn", "flashinfer-ai/flashinfer#2490",
              "The kernel takes the logarithm of a gate that is one already", "lens=1,1"},
             replacing<GdnForward>([](GdnForward& args) {
               const Buffer g(args.g, args.pieces);
               args.g = g.view();
               change_all(args.g, args.pieces,
                          [](double gate) { return std::log(std::abs(gate) + 1e-10); });
               compute(args);
             }));
  faults.add({"gdn-correlated-keys-overflow", "gdn", "NVIDIA/cudnn-frontend#1051",
              "A chunk of nearly equal keys with beta near 1 gives NaN", "lens=130 data=repeated"},
             replacing<GdnForward>([](GdnForward& args) {
               overflow_in_chunks(args, 0.7 * kTile, [&](const HeadRow& at) {
                 return overlap_with_previous(args, at);
               });
             }));
  faults.add({"gdn-state-in-bf16", "gdn", kNoReport,
              "With bf16 data, the state is rounded to bf16 between chunks, without declaring so",
              "lens=700 data=slow"},
             replacing<GdnForward>(
                 [](const Problem& problem) { return is_bf16(problem) && is_unsharded(problem); },
                 carry_state_in_bf16));
  faults.add_backward(
      {"gdn-dg-lost-under-fast-decay", "gdn", kNoReport,
       "With bf16 data, dg is 0 for a gate between -7 and -20", "lens=130 data=reset grad=1"},
      replacing<GdnBackward>(is_bf16, [](GdnBackward& args) {
        compute(args);
        if (!args.dg.present()) return;
        for_each_row(args.pieces, args.g.heads, [&](const HeadRow& at) {
          const double g = at.in(args.g).get(at.row, at.head);
          if (g < -7 && g > -20) at.in(args.dg).fill(at.row, at.head, 0);
        });
      }));
  faults.add({"gdn-l2norm-eps-on-mean", "gdn", "ml-explore/mlx-lm#1624",
              "l2norm adds its epsilon to the mean of the squares, which shows for short vectors",
              "lens=70 l2norm=1"},
             [](Injector& injector) {
               if (!injector.problem().flag("l2norm") || injector.problem().dtype == DType::fp32)
                 return;
               injector.replace<GdnForward>([](GdnForward& args) {
                 const Buffer q(args.q, args.pieces);
                 const Buffer k(args.k, args.pieces);
                 normalize_by_mean(args.q = q.view(), args.pieces);
                 normalize_by_mean(args.k = k.view(), args.pieces);
                 args.l2norm = false;
                 compute(args);
               });
             });
}

}  // namespace seamcheck::faults
