// Faults in the cache that carries a convolution from one call to the next.
#include <algorithm>
#include <cmath>

#include "harness/faults/family.hpp"

namespace seamcheck::faults {
namespace {

// Calls change(sequence, elements) on each channel's part of the cache that the kernel has written.
void change_cache(Injector& injector,
                  const std::function<void(int32_t, std::vector<double>&)>& change) {
  injector.replace<ConvCache>([change](ConvCache& args) {
    compute(args);
    for (int32_t sequence = 0; sequence < args.xt.tokens; ++sequence) {
      for (int32_t channel = 0; channel < args.xt.heads; ++channel) {
        std::vector<double> elements = Rows{args.xt}.values(sequence, channel);
        change(sequence, elements);
        store(args.xt.dtype, Rows{args.xt}.address(sequence, channel), args.xt.dim,
              elements.data());
      }
    }
  });
}

// On one rank, the cache is cut from y in place of x.
void cache_outputs(Injector& injector) {
  if (injector.ranks() > 1 || injector.problem().word("activation") != "silu") return;
  injector.replace<ConvCache>([y = injector.view("y")](ConvCache& args) {
    args.x = y;
    compute(args);
  });
}

// The rank that holds a sequence's last token writes zeros for the tokens that others hold.
void cache_from_last_piece(Injector& injector) {
  const Problem& problem = injector.problem();
  if (problem.sharding.partition == Partition::striped) return;
  const parallel::Shards shards(problem.layout, problem.sharding);
  std::vector<int64_t> first_held(problem.layout.sequences());
  for (int rank = 0; rank < injector.ranks(); ++rank) {
    for (const parallel::Span& span : shards.spans(rank)) {
      first_held[span.sequence] = std::max(first_held[span.sequence], span.first_position);
    }
  }
  change_cache(injector, [first_held, lengths = problem.layout.lengths](
                             int32_t sequence, std::vector<double>& elements) {
    const int64_t missing = std::ssize(elements) - (lengths[sequence] - first_held[sequence]);
    if (first_held[sequence] > 0 && missing > 0) std::fill_n(elements.begin(), missing, 0);
  });
}

}  // namespace

void add_cache_faults(Catalogue& faults) {
  faults.family("The convolution's cache");
  faults.add({"conv1d-cache-after-activation", "conv1d", kNoReport,
              "The layer works in place, so the cache holds activated outputs, not raw inputs",
              "lens=7,11 activation=silu with=x0"},
             cache_outputs);
  faults.add({"conv1d-cache-from-short-piece", "conv1d", kNoReport,
              "The cache comes from the last rank's piece alone, even if the window is longer",
              "lens=16,24 cp=2 with=xt"},
             cache_from_last_piece);
  faults.add({"conv1d-cache-forgets-older-cache", "conv1d", kNoReport,
              "After a step shorter than the window, zeros stand for what the old cache held",
              "lens=3,11 with=x0,xt"},
             altering<ConvCache>([](ConvCache& args) { args.x0 = {}; }));
  faults.add({"conv1d-cache-newest-first", "conv1d", kNoReport,
              "The cache is written with its newest input first", "lens=7,11 w=2 with=x0,xt"},
             [](Injector& injector) {
               change_cache(injector, [](int32_t /*sequence*/, std::vector<double>& elements) {
                 std::ranges::reverse(elements);
               });
             });
  faults.add({"conv1d-cache-serves-single-tokens", "conv1d", "huggingface/transformers#45513",
              "The cache is read only for steps of one token, and longer ones start from zeros",
              "lens=1,1 with=x0,xt"},
             [](Injector& injector) {
               if (std::ranges::max(injector.problem().layout.lengths) <= 1) return;
               altering<ConvForward>([](ConvForward& args) { args.x0 = {}; })(injector);
               altering<ConvBackward>([](ConvBackward& args) { args.forward.x0 = {}; })(injector);
             });
  faults.add_backward({"conv1d-cache-gradient-dropped", "conv1d", kNoReport,
                       "The gradient of the new cache never reaches the tokens that it copies",
                       "lens=7,11 with=x0,xt grad=1"},
                      altering<ConvBackward>([](ConvBackward& args) { args.dxt = {}; }));
}

}  // namespace seamcheck::faults
