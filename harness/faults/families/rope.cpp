// Faults in the positions, the pairs and the angles of rotary embeddings.
#include <cmath>

#include "harness/faults/family.hpp"

namespace seamcheck::faults {
namespace {

// Where the call gives no positions, `change` may alter those of each piece.
void replace_positions(Injector& injector, const std::function<void(int32_t, Piece&)>& change) {
  injector.replace<Rope>([change](Rope& args) {
    Pieces pieces = pieces_of(args.pieces);
    for (int32_t i = 0; i < args.pieces.count; ++i) change(i, pieces[i]);
    args.pieces = table_of(pieces);
    compute(args);
  });
}

// Each token is turned alone, at position 1 and by frequencies that are its rounded angles.
void round_angles(Rope& args) {
  for_each_row(args.pieces, 1, [&](const HeadRow& at) {
    std::vector<float> angles(args.pairs);
    for (int32_t i = 0; i < args.pairs; ++i) {
      const double position =
          args.positions.present()
              ? at.in(args.positions).get(at.row, 0, args.axis != nullptr ? args.axis[i] : 0)
              : at.piece.position(at.row);
      angles[i] = static_cast<float>(round_to(args.x.dtype, position * args.inv_freq[i]));
    }
    Piece token{.batch = at.piece.batch,
                .first_row = at.piece.first_row + at.row,
                .rows = 1,
                .first_position = 1};
    Rope alone = args;
    alone.positions = {};
    alone.axis = nullptr;
    alone.inv_freq = angles.data();
    alone.pieces = table_of(token);
    compute(alone);
  });
}

}  // namespace

void add_rope_faults(Catalogue& faults) {
  faults.family("Rotary embeddings");
  faults.add({"rope-positions-local-to-rank", "rope", kNoReport,
              "Each rank counts positions from 0 in its own piece of a sequence", "lens=7,11"},
             [](Injector& injector) {
               replace_positions(injector, [](int32_t /*sequence*/, Piece& piece) {
                 piece.first_position = piece.jump = 0;
                 piece.step = 1;
               });
             });
  faults.add({"rope-zigzag-chunks-run-on", "rope", kNoReport,
              "The second chunk of a zigzag takes the positions that follow the first",
              "lens=8,12 cp=2 partition=contiguous"},
             [](Injector& injector) {
               replace_positions(injector,
                                 [](int32_t /*sequence*/, Piece& piece) { piece.jump = 0; });
             });
  faults.add({"rope-positions-run-on-across-pack", "rope", kNoReport,
              "Positions do not restart at each sequence of a pack", "format=bshd lens=7,11"},
             [](Injector& injector) {
               if (!injector.is_thd()) return;
               replace_positions(injector, [starts = offsets_of(injector.problem().layout.padded)](
                                               int32_t sequence, Piece& piece) {
                 piece.first_position += static_cast<int32_t>(starts[sequence]);
               });
             });
  faults.add(
      {"rope-ignores-positions", "rope", "NVIDIA/Megatron-LM#453",
       "The table is built from the length, and the given positions are ignored", "lens=7,11 cp=2"},
      altering<Rope>([](Rope& args) {
        args.positions = {};
        args.axis = nullptr;
      }));
  faults.add(
      {"rope-reads-first-axis", "rope", kNoReport,
       "Every pair reads the first column of multimodal positions", "lens=7,11 with=positions"},
      altering<Rope>([](Rope& args) { args.axis = nullptr; }));
  faults.add({"rope-wrong-pairs", "rope", kNoReport,
              "Adjacent pairs are asked for, and halves are turned", "lens=7,11"},
             altering<Rope>([](Rope& args) { args.adjacent = false; }));
  faults.add({"rope-wrong-channels", "rope", kNoReport,
              "The last channels are asked for, and the first are turned", "lens=7 channels=last"},
             altering<Rope>([](Rope& args) { args.first_channel = 0; }));
  faults.add({"rope-angles-in-16-bits", "rope", kNoReport,
              "The angle is rounded to the data's type before its sine is taken", "lens=2"},
             replacing<Rope>([](const Problem& problem) { return problem.dtype != DType::fp32; },
                             round_angles));
  faults.add({"rope-frequencies-in-16-bits", "rope", "sgl-project/sglang-jax#1472",
              "Frequencies are rounded to the data's type before they meet the position", "lens=2"},
             replacing<Rope>([](Rope& args) {
               std::vector<float> rounded(args.inv_freq, args.inv_freq + args.pairs);
               for (float& value : rounded)
                 value = static_cast<float>(round_to(args.x.dtype, value));
               args.inv_freq = rounded.data();
               compute(args);
             }));
  faults.add_backward({"rope-gradient-turns-forward", "rope", kNoReport,
                       "The backward pass turns the same way as the forward pass", "lens=1 grad=1"},
                      altering<Rope>([](Rope& args) { args.inverse = false; }));
  faults.add_backward(
      {"rope-gradient-undoes-factor", "rope", kNoReport,
       "The backward pass inverts the map, so it divides by the factor", "lens=7,11 grad=1"},
      altering<Rope>([](Rope& args) {
        if (args.inverse) args.factor = 1 / args.factor;
      }));
}

}  // namespace seamcheck::faults
