// Faults in where a token is taken to lie.
#include <algorithm>
#include <cstring>

#include "harness/faults/family.hpp"

namespace seamcheck::faults {
namespace {

bool all_divide(const Layout& layout, int64_t multiple) {
  return layout.tail % multiple == 0 &&
         std::ranges::all_of(layout.padded, [=](int64_t length) { return length % multiple == 0; });
}

// Calls visit(row of y, its sequence, its position) for every row of the rank's shard.
template <class Visit>
void for_each_output_row(Injector& injector, const Visit& visit) {
  Pieces pieces = injector.pieces("y", parallel::Extent::padded);
  const View y = injector.view("y");
  for_each_row(table_of(pieces), 1, [&](const HeadRow& at) {
    visit(at.in(y).address(at.row, 0), at.entry, at.piece.position(at.row));
  });
}

// Fills the shard of a thd partition from the rows of x that `source(sequence, position)` names.
template <class Source>
void partition_from(Injector& injector, const Source& source) {
  injector.run();
  const Rows x{injector.view("x")};
  for_each_output_row(injector, [&](std::byte* y, int64_t sequence, int64_t position) {
    std::memcpy(y, x.address(source(sequence, position), 0), x.view.dim * size_of(x.view.dtype));
  });
}

}  // namespace

void add_layout_faults(Catalogue& faults) {
  faults.family("Padded and real lengths confused");
  faults.add(
      {"attention-last-padding-missed", "attention", "NVIDIA/TransformerEngine#3331",
       "Under cp, padding is overlooked if only the last sequence has any",
       "lens=7,11 cp=2 causal=1"},
      [](Injector& injector) {
        Layout& layout = injector.problem().layout;
        if (!injector.is_thd() || injector.problem().sharding.cp == 1 || layout.sequences() == 0)
          return;
        if (std::equal(layout.padded.begin(), layout.padded.end() - 1, layout.lengths.begin()))
          layout.lengths = layout.padded;
      });
  faults.add(
      {"attention-length-rounded-down", "attention", "NVIDIA/TransformerEngine#1930",
       "A real length is rounded down to a multiple of cp", "lens=6,10 cp=2 causal=1 grad=1"},
      [](Injector& injector) {
        if (!injector.is_thd()) return;
        for (int64_t& length : injector.problem().layout.lengths)
          length -= length % injector.problem().sharding.cp;
      });
  faults.add({"gdn-padding-taken-for-tokens", "gdn", "NVIDIA/Megatron-LM#5541",
              "A pack's storage boundaries are handed on as its real ones", "lens=7,11 tail=3"},
             [](Injector& injector) {
               Layout& layout = injector.problem().layout;
               if (injector.is_thd()) layout.lengths = layout.padded;
             });
  faults.add(
      {"partition-indexes-unpadded-tokens", "partition", "verl-project/verl#5981",
       "Padded chunk offsets index the unpadded tokens, where a sequence fills under half its rows",
       "lens=7,11 cp=2"},
      [](Injector& injector) {
        if (!injector.is_thd() || injector.problem().sharding.cp == 1) return;
        const Layout& layout = injector.problem().layout;
        const std::vector<int64_t> starts = offsets_of(layout.padded);
        partition_from(injector, [&](int64_t sequence, int64_t position) {
          const bool is_short = sequence < layout.sequences() &&
                                2 * layout.lengths[sequence] < layout.padded[sequence];
          // Past its last token lie those of the next sequence.
          const int64_t beyond = is_short ? position - layout.lengths[sequence] : -1;
          return beyond < 0 ? starts[sequence] + position
                            : (starts[sequence + 1] + beyond) % layout.rows();
        });
      });

  faults.family("Shard order and shifts");
  faults.add({"gdn-contiguous-as-zigzag", "gdn", "THUDM/slime#1871",
              "Contiguous shards are reassembled as though they were a zigzag", "lens=24,40 cp=2"},
             [](Injector& injector) {
               Problem& problem = injector.problem();
               if (problem.sharding.partition == Partition::contiguous &&
                   all_divide(problem.layout, 2 * problem.sharding.cp)) {
                 problem.sharding.partition = Partition::zigzag;
               }
             });
  faults.add({"roll-stays-in-shard", "roll", "AI-Hypercomputer/maxtext#4623",
              "No token crosses from one rank to another", "lens=7,11"},
             [](Injector& injector) { injector.lose_messages(); });
  faults.add({"roll-crosses-sequences", "roll", "AI-Hypercomputer/maxtext#4623",
              "A pack is shifted as one sequence", "lens=11 cp=2 grad=1"},
             [](Injector& injector) {
               if (injector.is_thd())
                 injector.run_gathered(as_one_sequence(injector.problem().layout));
             });
  faults.add({"roll-shifts-labels-twice", "roll", "radixark/miles#2215",
              "int64 labels are shifted by both the caller and the model", "lens=7,11 dtype=bf16"},
             [](Injector& injector) {
               Problem& problem = injector.problem();
               if (problem.dtype == DType::int64 && problem.integer("shift") == -1)
                 problem.set("shift", "-2");
             });
  faults.add(
      {"roll-clears-one-row", "roll", "Megatron-LM, roll_tensor",
       "Under bshd any shift is accepted, but wrapped tokens are cleared only at the last position",
       "format=bshd lens=9,9"},
      [](Injector& injector) {
        const Problem& problem = injector.problem();
        const int64_t length = problem.layout.axis_length();
        const int64_t shift = problem.integer("shift");
        if (injector.is_thd() || injector.ranks() > 1 || shift >= 0 || shift < -length) return;
        injector.run();
        const View x = injector.view("x");
        for_each_output_row(injector, [&](std::byte* y, int32_t sequence, int64_t position) {
          if (position - shift < length || position == length - 1) return;
          std::memcpy(y, Rows{x, {.batch = sequence}}.address(position - shift - length, 0),
                      x.dim * size_of(x.dtype));
        });
      });
  faults.add(
      {"partition-repeats-rows-in-tail", "partition", "TransformerEngine, THD index map",
       "Rows past the last offset are mapped into the last sequence", "lens=7,11 cp=2"},
      [](Injector& injector) {
        const Layout& layout = injector.problem().layout;
        if (layout.tail == 0 || layout.sequences() == 0 || injector.problem().sharding.cp == 1)
          return;
        const std::vector<int64_t> starts = offsets_of(layout.padded);
        partition_from(injector, [&](int64_t sequence, int64_t position) {
          return starts[std::min(sequence, layout.sequences() - 1)] + position;
        });
      });
  faults.add_validation({"gdn-checks-cp-not-2cp", "gdn", "Megatron-LM, GDN all-to-all",
                         "Checks a pack's lengths against cp where the zigzag needs 2cp",
                         "lens=7,9 padded=7,9 cp=2 expect=refuse"},
                        [](const Problem& problem) {
                          const auto& [cp, sp, partition] = problem.sharding;
                          return problem.layout.format == Format::thd &&
                                 partition == Partition::zigzag && cp > 1 &&
                                 all_divide(problem.layout, cp) &&
                                 !all_divide(problem.layout, 2 * cp);
                        });
}

}  // namespace seamcheck::faults
