// Faults of a kernel that was written for one model, and is given a relative: KDA's decays, a beta
// above 1, or DSA's weights.
#include <algorithm>
#include <cmath>

#include "harness/faults/family.hpp"

namespace seamcheck::faults {
namespace {

// Runs the kernel on a copy of one fp32 input, which `change` has altered.
template <class Arguments>
void replace_input(Injector& injector, View Arguments::*input, Table<Piece> Arguments::*pieces,
                   void (*change)(const View&, const Table<Piece>&)) {
  injector.replace<Arguments>([=](Arguments& args) {
    if (!(args.*input).present()) return compute(args);
    const Buffer copy(args.*input, args.*pieces);
    change(copy.view(), args.*pieces);
    args.*input = copy.view();
    compute(args);
  });
}

Injection with_gates(void (*change)(const View&, const Table<Piece>&)) {
  return [change](Injector& injector) {
    replace_input(injector, &GdnForward::g, &GdnForward::pieces, change);
  };
}

Injection with_weights(void (*change)(const View&, const Table<Piece>&)) {
  return [change](Injector& injector) {
    replace_input(injector, &SelectBlocks::weights, &SelectBlocks::queries, change);
  };
}

// Each gate becomes the difference of two fp32 sums, which run back from its chunk's last row.
void rebase_on_last_row(const View& g, const Table<Piece>& pieces) {
  constexpr int32_t kChunk = 16;
  constexpr float kFloor = -5;  // A kernel of this kind serves no faster decay.
  if (g.dim == 1) return;
  for_each_row(pieces, g.heads, [&](const HeadRow& at) {
    const int32_t end = std::min((at.row / kChunk + 1) * kChunk, at.piece.rows);
    for (int32_t i = 0; i < g.dim; ++i) {
      float later = 0;
      for (int32_t row = end - 1; row > at.row; --row)
        later += std::max(kFloor, static_cast<float>(at.in(g).get(row, at.head, i)));
      const auto gate = static_cast<float>(at.in(g).get(at.row, at.head, i));
      at.in(g).set(at.row, at.head, i, (later + gate) - later);
    }
  });
}

}  // namespace

void add_relative_faults(Catalogue& faults) {
  faults.family("KDA, DSA and large beta");
  faults.add({"kda-one-decay-for-all-channels", "gdn", kNoReport,
              "Every channel of a head decays by the first channel's gate", "lens=7,11"},
             with_gates([](const View& g, const Table<Piece>& pieces) {
               for_each_row(pieces, g.heads, [&](const HeadRow& at) {
                 at.in(g).fill(at.row, at.head, at.in(g).get(at.row, at.head));
               });
             }));
  faults.add({"kda-decays-rebased-on-later-row", "gdn", "fla-org/flash-linear-attention#1242",
              "Decays are rebased on a later row, which reaches earlier outputs through rounding",
              "lens=37 g_per=channel"},
             with_gates(rebase_on_last_row));
  faults.add_backward(
      {"kda-gate-gradient-averaged", "gdn", kNoReport,
       "Every channel's gate gets the mean of the head's gradients", "lens=7,11 grad=1"},
      replacing<GdnBackward>([](GdnBackward& args) {
        compute(args);
        for_each_row(args.pieces, args.dg.heads, [&](const HeadRow& at) {
          const std::vector<double> share(args.dg.dim, 1.0 / args.dg.dim);
          const double mean = dot(at.in(args.dg).values(at.row, at.head), share);
          at.in(args.dg).fill(at.row, at.head, mean);
        });
      }));
  faults.add({"gdn-beta-clamped-to-one", "gdn", kNoReport,
              "A beta above 1, which gives a negative eigenvalue, is clamped", "lens=7,11"},
             [](Injector& injector) {
               replace_input(injector, &GdnForward::beta, &GdnForward::pieces,
                             [](const View& beta, const Table<Piece>& pieces) {
                               change_all(beta, pieces, [](double b) { return std::min(b, 1.0); });
                             });
             });
  faults.add({"dsa-weights-dropped", "qsa_select", kNoReport,
              "The heads' scores are summed without their weights", "lens=37 topk=3"},
             altering<SelectBlocks>([](SelectBlocks& args) { args.weights = {}; }));
  faults.add({"dsa-weights-lose-their-sign", "qsa_select", kNoReport,
              "Weights are taken to be positive, so a head that counts against a key counts for it",
              "lens=37 topk=3"},
             with_weights([](const View& weights, const Table<Piece>& pieces) {
               change_all(weights, pieces, [](double weight) { return std::abs(weight); });
             }));
}

}  // namespace seamcheck::faults
