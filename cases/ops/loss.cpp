#include "cases/rules.hpp"

namespace seamcheck::cases {
namespace {

// Under data=prompts, only the end of a sequence counts, so that ranks differ widely and some have
// nothing. Under data=sparse, so do whole sequences.
RowFill mask_fill(const Case& c) {
  return [data = c.data, lengths = c.problem.layout.lengths](Row& row) {
    const Random random = row.root.named("prompts")[row.sequence];
    bool counts = row.own.below(4) > 0;
    if (data == "prompts") {
      counts = 8 * (row.position + 1) > lengths[row.sequence] * (3 + random.below(5));
    }
    if (data == "sparse") counts = random.below(3) > 0 && row.own.below(9) == 0;
    row.values[0] = counts && data != "masked" ? 1 : 0;
  };
}

// Losses differ between sequences and fall along each, as real ones do. Otherwise every way to
// weigh them would give nearly the same mean.
RowFill token_loss_fill(const Case& c) {
  const double scale = c.data == "large" ? large_scale(c, 1024) : 1;
  const double mean = c.data == "signed" ? 0 : 1;
  return [=](Row& row) {
    const auto level = static_cast<double>(1 + row.root.named("levels")[row.sequence].below(6));
    const double trend = 1 + 32 / (16 + static_cast<double>(row.position));
    row.values[0] = scale * (mean * level * trend + row.own.normal() / 4);
  };
}

RowFill fill(const Case& c, const TensorSpec& input) {
  if (input.name == "mask") return mask_fill(c);
  if (!input.is_gradient()) return token_loss_fill(c);
  // Far from 0 and from 1, and large under fp16, as a loss scale is.
  const double scale = c.problem.dtype == DType::fp16 ? 256 : 1;
  return rounded_fill(c, normal_fill(scale / 4, 3 * scale));
}

const std::vector<std::string> kReductions = {"token_mean", "sum", "sequence_mean", "sequence_sum"};

std::vector<std::string> named_cases(Tier tier) {
  // NVIDIA/Megatron-LM#7513, and a rank with no real token.
  std::vector<std::string> cases = {
      "lens=64 cp=2 partition=contiguous with=mask data=prompts grad=1", "lens=1 cp=4 grad=1",
      "lens=37,2 with=mask shift=-1 grad=1"};
  if (tier == Tier::full) cases.emplace_back("lens=2097153,3 cp=8 with=mask dtype=fp32 grad=1");
  return cases;
}

std::vector<std::string> sweeps() {
  const std::vector<std::string> reductions =
      crossed(axis_of("reduction", kReductions), {"grad=1"});
  std::vector<std::string> cases = over_all_shardings(
      crossed(reductions, {"lens=139,5,42 with=mask data=prompts shift=-1"}), {"auto"});
  append(cases, at_each_short_length("grad=1 shift=-2"));
  // Nothing counts; sums and counts pass the range of 16 bits; more sequences than threads.
  append(cases, crossed(reductions, {"lens=139,4 with=mask data=masked cp=2", "lens=2,1 shift=-2",
                                     "lens=66051,3 dtype=fp16", "lens=643,9 data=large dtype=fp16",
                                     "lens=1x4100,0,5 with=mask"}));
  return cases;
}

}  // namespace

Rules loss_rules() {
  return {.fills = {"normal", "prompts", "sparse", "signed"},
          .named_fills = {"masked", "large"},
          .fill = fill,
          .axes = {axis_of("dtype", {"fp32", "fp32", "bf16", "fp16"}),
                   axis_of("reduction", kReductions),
                   axis_of("shift", {"0", "0", "-1", "-2", "3"}),
                   {"", "with=mask", "with=mask"}},
          .sweeps = sweeps,
          .named_cases = named_cases};
}

}  // namespace seamcheck::cases
