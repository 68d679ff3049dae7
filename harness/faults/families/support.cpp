// Faults that take a case which they cannot compute, or refuse one which they should take.
#include <algorithm>
#include <bit>
#include <cstdlib>
#include <stdexcept>

#include "core/error.hpp"
#include "harness/faults/family.hpp"

namespace seamcheck::faults {
namespace {

// The indexer takes its shard for the whole sequence: positions and blocks count from its start.
void select_within_shard(SelectBlocks& args) {
  Pieces queries = pieces_of(args.queries);
  Pieces candidates = pieces_of(args.candidates);
  for (std::size_t i = 0; i < queries.size(); ++i) {
    const int32_t unseen =
        std::min(queries[i].first_position / args.block_size, candidates[i].rows);
    queries[i].first_position = 0;
    candidates[i].first_row += unseen;
    candidates[i].rows -= unseen;
  }
  args.queries = table_of(queries);
  args.candidates = table_of(candidates);
  compute(args);
}

void attend_densely(Injector& injector) {
  constexpr Mask kCausal{.right = 0};
  injector.replace<SparseAttentionForward>([=](SparseAttentionForward& f) {
    compute(AttentionForward{f.q, f.k, f.v, f.o, f.lse, f.queries, f.keys, kCausal, f.scale});
  });
  injector.replace<SparseAttentionBackward>([=](SparseAttentionBackward& args) {
    const SparseAttentionForward& f = args.forward;
    compute(AttentionBackward{f.q, f.k, f.v, f.o, f.lse, args.d_o, args.dq, args.dk, args.dv,
                              f.queries, f.keys, kCausal, f.scale});
  });
}

}  // namespace

void add_support_faults(Catalogue& faults) {
  faults.family("Wrong claims of support");
  faults.add({"qsa-indexer-sees-shard", "qsa", "modelscope/mcore-bridge#184",
              "Under sp the indexer sees one shard while attention sees the whole sequence",
              "lens=61,64 topk=3 cp=2"},
             [](Injector& injector) {
               if (injector.problem().sharding.sp > 1)
                 injector.replace<SelectBlocks>(select_within_shard);
             });
  faults.add({"qsa-dense-fallback", "qsa_attention", "modelscope/mcore-bridge#184",
              "Under sp, dense attention is silently substituted", "lens=14 sp=2 topk=3 grad=1"},
             [](Injector& injector) {
               if (injector.problem().sharding.sp > 1) attend_densely(injector);
             });
  faults.add(
      {"qsa-claims-then-aborts", "qsa_attention", "mcore-bridge, qsa_sparse_supported",
       "Claims every head size, then aborts unless it is a power of two", "lens=37 topk=3 d=32"},
      [](Injector& injector) {
        if (!std::has_single_bit<uint64_t>(injector.problem().integer("d"))) std::abort();
      });
  faults.add_validation(
      {"zigzag-accepts-any-length", "partition", "jzhang38/EasyContext#57",
       "Accepts a batch whose length is no multiple of 2cp", "format=bshd lens=18 padded=20 cp=2"},
      [](const Problem& problem) {
        return problem.layout.format != Format::thd &&
               problem.sharding.partition == Partition::zigzag &&
               problem.layout.axis_length() % problem.sharding.length_multiple() != 0;
      });
  faults.add(
      {"roll-unpadded-offsets", "roll", "NVIDIA/Megatron-LM#4495",
       "Uses the unpadded offsets of a padded pack as addresses", "lens=8,11 padded=8,12 cp=2"},
      [](Injector& injector) {
        const Layout& layout = injector.problem().layout;
        if (injector.is_thd() && layout.lengths != layout.padded)
          injector.run_gathered(without_gaps(layout));
      });
  faults.add(
      {"roll-tiny-sequence-fails", "roll", "NVIDIA/Megatron-LM#4495",
       "Fails where a real length leaves a rank one row for its two chunks", "lens=4,7 cp=2"},
      [](Injector& injector) {
        const Problem& problem = injector.problem();
        if (!injector.is_thd() || problem.sharding.cp == 1 ||
            problem.sharding.partition != Partition::zigzag)
          return;
        for (const int64_t length : problem.layout.lengths) {
          if (length / problem.sharding.cp == 1)
            throw std::out_of_range("there is no second chunk");
        }
      });
  faults.add_validation({"gdn-refuses-offsets", "gdn", "radixark/miles#1292",
                         "Refuses packing offsets under bshd and sbhd, where they mean nothing",
                         "format=bshd lens=73"},
                        [](const Problem& problem) {
                          if (!problem.ignored_offsets.empty())
                            throw InvalidInput("packing is not supported");
                          return false;
                        });
  faults.add_validation({"gdn-refuses-packs", "gdn", "radixark/miles#1292",
                         "Calls every thd pack invalid", "format=sbhd lens=9,73"},
                        [](const Problem& problem) {
                          if (problem.layout.format == Format::thd)
                            throw InvalidInput("packing is not supported");
                          return false;
                        });
}

}  // namespace seamcheck::faults
