// Faults in which tokens count towards a loss, and in what it is divided by.
#include <algorithm>

#include "harness/faults/family.hpp"

namespace seamcheck::faults {
namespace {

// The parts as one rank would have them if it were alone.
class OwnParts {
 public:
  OwnParts(const LossParts& all, int64_t rank) : all_(all) {
    for (int64_t i = 0; i < all.sequences; ++i) {
      const double* own = all.sums + (i * all.ranks + rank) * 2;
      sums_.insert(sums_.end(), own, own + 2);
    }
  }

  LossParts parts() const { return {sums_.data(), all_.sequences, 1, all_.reduction}; }

  // Its loss and its count.
  std::pair<float, int32_t> result() const {
    std::pair<float, int32_t> own;
    compute(LossForward{parts(), &own.first, &own.second});
    return own;
  }

 private:
  LossParts all_;
  std::vector<double> sums_;
};

bool is_token_mean(const Problem& problem) { return problem.word("reduction") == "token_mean"; }

void divide_gradient_by_own_count(Injector& injector) {
  if (!is_token_mean(injector.problem())) return;
  injector.replace<LossBackward>([rank = injector.call().rank](LossBackward& args) {
    const OwnParts own(args.parts, rank);
    const float dloss = *args.dloss / static_cast<float>(args.parts.ranks);
    args.parts = own.parts();
    args.dloss = &dloss;
    compute(args);
  });
}

void average_ranks_means(Injector& injector) {
  if (!is_token_mean(injector.problem())) return;
  divide_gradient_by_own_count(injector);
  injector.replace<LossForward>([](LossForward& args) {
    compute(args);
    double total = 0;
    for (int rank = 0; rank < args.parts.ranks; ++rank)
      total += OwnParts(args.parts, rank).result().first;
    *args.loss = static_cast<float>(total / args.parts.ranks);
  });
}

// A mean over sequences, in both passes, divides by all of them.
void average_over_all_sequences(Injector& injector) {
  if (!injector.problem().word("reduction").starts_with("sequence")) return;
  const auto factor = [](const LossParts& parts) {
    double counted = 0;
    for (int32_t i = 0; i < parts.sequences; ++i) counted += parts.count(i) > 0 ? 1 : 0;
    return static_cast<float>(counted / parts.sequences);
  };
  injector.replace<LossForward>([factor](LossForward& args) {
    compute(args);
    *args.loss *= factor(args.parts);
  });
  injector.replace<LossBackward>([factor](LossBackward& args) {
    const float dloss = *args.dloss * factor(args.parts);
    args.dloss = &dloss;
    compute(args);
  });
}

}  // namespace

void add_loss_faults(Catalogue& faults) {
  faults.family("Normalising the loss");
  faults.add({"loss-mean-of-ranks-means", "loss", "NVIDIA/Megatron-LM#7513",
              "Each shard divides by its own count of tokens, and the ranks are averaged",
              "lens=8,12 cp=2 grad=1"},
             average_ranks_means);
  faults.add_backward({"loss-gradient-by-own-count", "loss", "NVIDIA/Megatron-LM#7513",
                       "The loss is right, but each shard's gradient is divided by its own count",
                       "lens=8,12 cp=2 grad=1"},
                      divide_gradient_by_own_count);
  faults.add({"loss-rank-without-tokens", "loss", kNoReport,
              "Ranks' means are weighted by their counts, and that of a rank with none is 0 / 0",
              "lens=7,11 cp=2"},
             replacing<LossForward>(is_token_mean, [](LossForward& args) {
               compute(args);
               for (int rank = 0; *args.count > 0 && rank < args.parts.ranks; ++rank) {
                 if (OwnParts(args.parts, rank).result().second == 0) *args.loss = kNan;
               }
             }));
  faults.add({"loss-nothing-counts", "loss", kNoReport,
              "A batch in which no token counts divides 0 by 0", "lens=1,0 cp=2"},
             replacing<LossForward>(is_token_mean, [](LossForward& args) {
               compute(args);
               if (*args.count == 0) *args.loss = kNan;
             }));
  faults.add({"loss-mask-not-rolled", "loss", kNoReport,
              "The labels are shifted for a further prediction, and their mask is not",
              "lens=7,11 with=mask grad=1"},
             [](Injector& injector) { injector.problem().set("shift", "0"); });
  faults.add({"loss-mask-rolls-across-pack", "loss", kNoReport,
              "The mask is rolled over the whole pack, into each sequence from the next",
              "lens=18 with=mask shift=-1 grad=1"},
             [](Injector& injector) {
               Problem& problem = injector.problem();
               if (injector.is_thd() && injector.ranks() == 1 && is_token_mean(problem) &&
                   problem.layout.padded == problem.layout.lengths) {
                 problem.layout = as_one_sequence(problem.layout);
               }
             });
  faults.add({"loss-averages-over-all-sequences", "loss", kNoReport,
              "A mean over sequences also divides by those in which no token counts",
              "lens=7,11 reduction=sequence_mean grad=1"},
             average_over_all_sequences);
  faults.add({"loss-counts-in-bf16", "loss", kNoReport,
              "Each piece's count of tokens is held in bf16, which is exact only up to 256",
              "lens=256,255 grad=1"},
             replacing<LossSums>([](LossSums& args) {
               compute(args);
               for (int64_t i = 0; i < args.pieces.count; ++i)
                 args.sums[2 * i + 1] = round_to(DType::bf16, args.sums[2 * i + 1]);
             }));
}

}  // namespace seamcheck::faults
