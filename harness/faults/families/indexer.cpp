// Faults in QSA's indexer: its top-k and its rotation.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "harness/faults/family.hpp"

namespace seamcheck::faults {
namespace {

struct Candidate {
  float score = 0;
  int32_t id = 0;
};
using Candidates = std::vector<Candidate>;

bool beats(const Candidate& a, const Candidate& b) { return a.score > b.score; }

// Chooses again for each query with more than `many` candidates. `prepare` may drop or reorder
// them; among equal scores the earliest then wins.
void select_again(const SelectBlocks& args, int32_t many,
                  const std::function<void(Candidates&)>& prepare) {
  compute(args);
  std::vector<std::vector<double>> keys(args.k_blocks.tokens);
  for (int32_t row = 0; row < args.k_blocks.tokens; ++row)
    keys[row] = Rows{args.k_blocks}.values(row, 0);
  for_each_row(args.queries, 1, [&](const HeadRow& at) {
    const int32_t count = (at.piece.position(at.row) + 1) / args.block_size;
    if (count <= std::max(many, args.blocks.dim)) return;
    Candidates candidates(count);
    for (int32_t head = 0; head < args.q.heads; ++head) {
      const std::vector<double> q = at.in(args.q).values(at.row, head);
      for (int32_t id = 0; id < count; ++id) {
        candidates[id].id = id;
        candidates[id].score +=
            std::max(0.0, dot(q, keys[args.candidates.host[at.entry].first_row + id]));
      }
    }
    prepare(candidates);
    std::stable_sort(candidates.begin(), candidates.end(), beats);
    for (int32_t slot = 0; slot < args.blocks.dim; ++slot)
      at.in(args.blocks).set(at.row, 0, slot, candidates[slot].id);
  });
}

// A radix select keeps the bin that holds the cut-off in a buffer, and drops what does not fit.
void select_with_small_buffer(SelectBlocks& args) {
  constexpr int32_t kBuffer = 3708;
  const auto bin_of = [](const Candidate& candidate) {
    return std::bit_cast<uint32_t>(candidate.score) >> 21U;
  };
  select_again(args, kBuffer, [&](Candidates& candidates) {
    Candidates ranked = candidates;
    std::nth_element(ranked.begin(), ranked.begin() + args.blocks.dim - 1, ranked.end(), beats);
    const uint32_t cutoff = bin_of(ranked[args.blocks.dim - 1]);
    int32_t held = 0;
    for (Candidate& candidate : candidates) {
      if (bin_of(candidate) == cutoff && ++held > kBuffer) candidate.score = -1;
    }
  });
}

// Turns each pair on to `angle(position, frequency)`.
Injection rotating_by(double (*angle)(double position, double frequency)) {
  return replacing<NormRotate>([angle](NormRotate& args) {
    compute(args);
    const int32_t pairs = args.rope_dim / 2;
    for_each_row(args.y_pieces, args.y.heads, [&](const HeadRow& at) {
      const double position = args.x_pieces.host[at.entry].position(at.row * args.pool);
      const Rows y = at.in(args.y);
      for (int32_t i = 0; i < pairs; ++i) {
        const double frequency = std::pow(args.rope_theta, -1.0 * i / pairs);
        const double turn = angle(position, frequency) - position * frequency;
        const double a = y.get(at.row, at.head, i);
        const double b = y.get(at.row, at.head, i + pairs);
        y.set(at.row, at.head, i, a * std::cos(turn) - b * std::sin(turn));
        y.set(at.row, at.head, i + pairs, b * std::cos(turn) + a * std::sin(turn));
      }
    });
  });
}

}  // namespace

void add_indexer_faults(Catalogue& faults) {
  faults.family("Top-k and rotation");
  faults.add({"topk-buffer-overflows", "qsa_select", "vllm-project/vllm#55314",
              "Past 3,708 candidates in the cut-off's bin, later ones are dropped",
              "lens=300 block_size=1 topk=8 data=clustered"},
             replacing<SelectBlocks>(select_with_small_buffer));
  faults.add({"topk-ties-race", "qsa_select", "vllm-project/vllm#54521",
              "Every selection is right, but ties fall differently at each call",
              "lens=70 topk=3 data=equal"},
             replacing<SelectBlocks>([](SelectBlocks& args) {
               select_again(args, 0, [](Candidates& all) {
                 std::rotate(all.begin(), all.begin() + race_order() % all.size(), all.end());
               });
             }));
  faults.add({"rope-frequencies-in-bf16", "qsa_compress", "sgl-project/sglang-jax#1472",
              "The frequencies are rounded to bf16 before they meet the position", "lens=7,5"},
             rotating_by([](double position, double frequency) {
               return position * round_to(DType::bf16, frequency);
             }));
  faults.add({"rope-positions-in-tf32", "qsa_compress", "huggingface/transformers#48428",
              "Positions keep 11 bits, so they are wrong only past 2,048",
              "lens=2047 block_size=1 di=16 rope_dim=8"},
             rotating_by([](double position, double frequency) {
               return round_to(DType::fp16, position / 1024) * 1024 * frequency;
             }));
}

}  // namespace seamcheck::faults
