// Faults that take an option and do something else.
#include <algorithm>

#include "harness/faults/family.hpp"

namespace seamcheck::faults {

void add_option_faults(Catalogue& faults) {
  faults.family("Options dropped silently");
  faults.add_backward(
      {"attention-determinism-dropped", "attention", "Dao-AILab/flash-attention#1766",
       "Gradients vary in their last fp32 bits from call to call, even when asked not to",
       "lens=130 grad=1"},
      replacing<AttentionBackward>([](AttentionBackward& args) {
        if (args.add) return compute(args);
        const View dq = args.dq;
        const Buffer sums(dq);
        args.dq = sums.view();
        compute(args);
        // Another order of atomic additions would move the sums about as much.
        for_each_row(args.queries, dq.heads, [&](const HeadRow& at) {
          const double factor = 1 + 0x1p-24 * (race_order() % 7);
          for (int32_t i = 0; i < dq.dim; ++i) {
            at.in(dq).set(at.row, at.head, i, factor * at.in(args.dq).get(at.row, at.head, i));
          }
        });
      }));
  faults.add(
      {"conv1d-boundaries-dropped", "conv1d", "modelscope/ms-swift#9618",
       "Without sp, a pack's offsets are lost before the layer, which runs on one long sequence",
       "lens=7,9 sp=2 grad=1"},
      [](Injector& injector) {
        Layout& layout = injector.problem().layout;
        if (injector.is_thd() && injector.ranks() == 1) layout = as_one_sequence(layout);
      });
  faults.add({"attention-alignment-follows-lengths", "attention", "ml-explore/mlx#2967",
              "bottom_right turns into top_left where queries outnumber keys",
              "lens=9 lens_k=20 causal=1"},
             [](Injector& injector) {
               Problem& problem = injector.problem();
               if (std::ranges::equal(problem.layout.lengths, problem.keys().lengths,
                                      std::greater_equal())) {
                 problem.set("align", "top_left");
               }
             });
  faults.add({"attention-window-one-key-wider", "attention", "huggingface/transformers#39408",
              "A left window takes one key too many", "lens=34 causal=1 window_left=33"},
             [](Injector& injector) {
               Problem& problem = injector.problem();
               const int64_t window = problem.integer("window_left");
               if (window > 0) problem.set("window_left", std::to_string(window + 1));
             });
}

}  // namespace seamcheck::faults
