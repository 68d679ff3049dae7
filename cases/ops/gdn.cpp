// Most fills decay slowly: under fast gates a lost or leaked state is gone before it shows.
#include <cmath>
#include <map>

#include "cases/rules.hpp"

namespace seamcheck::cases {
namespace {

RowFill gate_fill(const Case& c) {
  static const std::map<std::string, double> means = {
      {"no_decay", 0}, {"repeated", 0}, {"slow", -0.001}, {"medium", -0.05}, {"fast", -9}};
  const auto named = means.find(c.data);
  const double mean = named == means.end() ? -0.01 : named->second;
  return [mean, resets = c.data == "reset"](Row& row) {
    constexpr double kReset = -1000;
    for (std::size_t head = 0; head < row.values.size(); ++head) {
      const Random random = row.own[head];
      const bool is_reset = resets && random[0].below(24) == 0;
      row.values[head] = is_reset ? kReset : 0.0 + mean * (0.5 + random.uniform());
    }
  };
}

RowFill beta_fill(const Case& c) {
  if (c.data == "aligned") return normal_fill(0, 1);
  return rounded_fill(c, [top = c.data == "small_beta" ? 0.01 : 1.0](Row& row) {
    for (std::size_t head = 0; head < row.values.size(); ++head) {
      row.values[head] = top * (0.02 + 0.98 * row.own[head].uniform());
    }
  });
}

// The recurrence is stable only for keys of about unit length, so without l2norm they have it.
RowFill direction_fill(const Case& c) {
  // The squares of a faint row sum to about l2norm's epsilon, give or take its width.
  return [repeated = c.data == "repeated", aligned = c.data == "aligned",
          size = c.data == "faint" ? 0x1p-10 : 1, unit = !c.problem.flag("l2norm")](Row& row) {
    row.set_normal(repeated ? row.of("directions", row.own.below(3), row.head) : row.own, size);
    // Keys near one direction, with beta = 1, are the hardest case for a chunk's triangular solve.
    for (std::size_t i = 0; aligned && i < row.values.size(); ++i) {
      row.values[i] += 3 * row.of("directions", 0, row.head)[i].normal();
    }
    if (!unit) return;
    double squares = 0x1p-40;
    for (const double value : row.values) squares += value * value;
    for (double& value : row.values) value /= std::sqrt(squares);
  };
}

RowFill fill(const Case& c, const TensorSpec& input) {
  if (input.is_gradient()) return gradient_fill(c);
  if (input.name == "g") return gate_fill(c);
  if (input.name == "beta") return beta_fill(c);
  if (input.name == "q" || input.name == "k") return direction_fill(c);
  return normal_fill(input.name == "h0" ? 0.5 : 1);
}

bool allows(const Choice& choice) {
  constexpr int64_t kLargestState = 1 << 16;
  constexpr int64_t kLargestStateOfMany = 1 << 10;
  const int64_t state =
      choice.number("hv") * choice.number("k") * choice.number("v", choice.number("k"));
  if (state > (choice.text("@pack") == "many" ? kLargestStateOfMany : kLargestState)) return false;
  if (choice.text("with").ends_with("dht") && choice.number("grad") == 0) return false;
  return choice.text("scheme") != "all_to_all" ||
         choice.number("hk") % (choice.number("cp") * choice.number("sp")) == 0;
}

CoveringAxis head_dims() {
  return {"k=8",       "k=16",      "k=16",  "k=16 v=24",  "k=32",       "k=64",
          "k=64 v=16", "k=80 v=96", "k=128", "k=192 v=32", "k=24 v=256", "k=256"};
}

std::vector<std::string> named_cases(Tier tier) {
  // radixark/miles#1292: bshd must ignore the offsets, and thd must work.
  std::vector<std::string> cases = {"format=bshd lens=73 offsets=0,0,1,66,73 data=slow",
                                    "format=thd lens=0,1,65,7 data=slow grad=1",
                                    // The real head size, which Hopper's kernels take.
                                    "lens=0,331,1 hv=3 k=128 data=slow with=h0,dht grad=1",
                                    "hk=2 hv=3 expect=refuse"};
  if (tier == Tier::smoke) return cases;
  append(cases, crossed({"lens=1031,37 hk=2 k=16 data=slow with=h0,dht grad=1"},
                        {"cp=1", "cp=2 scheme=all_to_all", "cp=8 partition=contiguous"}));
  if (tier == Tier::standard) return cases;
  append(cases, crossed({"lens=1021,1,515 hk=16 hv=48 k=128 l2norm=1 with=h0,dht grad=1",
                         "lens=8191 hk=2 hv=8 k=128 l2norm=1 data=slow grad=1"},
                        {"cp=1", "cp=2 scheme=all_to_all", "cp=8 partition=contiguous"}));
  append(cases, {"lens=2x70000 hv=1 k=8 with=h0,dht grad=1",
                 // Three batches of sequences, the first of them all empty.
                 "lens=0x1030,70,1x1100 hv=1 k=128 with=h0,dht grad=1",
                 // v and o pass 2^31 elements.
                 "format=bshd lens=2048x65 hk=1 hv=64 k=8 v=256 sample=16"});
  return cases;
}

std::vector<std::string> sweeps() {
  std::vector<std::string> cases;
  for (const char* options : {"hv=2 l2norm=1 data=slow", "hv=1 with=h0,dht"}) {
    append(cases, over_several_tiles(crossed(head_dims(), crossed({options}, {"grad=1"}))));
  }
  append(cases, over_all_shardings({"lens=267,0,5,42 hk=4 hv=8 k=8 data=slow with=h0,dht grad=1"},
                                   {"all_to_all", "state_passing"}));
  // Few heads of the real size, where fast kernels cut a sequence across thread blocks.
  cases.emplace_back(
      "lens=0,1025,3,2048,0,300,257 hv=3 k=128 v=72 data=no_decay with=h0,dht grad=1 "
      "memory=strided");
  append(cases, crossed({"lens=0,1025,3,1600 hv=3 k=128 with=h0,dht grad=1"},
                        {"data=slow", "data=slow dtype=fp16 l2norm=1 format=bshd", "data=repeated",
                         "data=reset memory=strided"}));
  cases.emplace_back(
      "lens=3301 hv=2 k=128 data=slow with=h0,dht grad=1 cp=4 partition=contiguous "
      "scheme=state_passing");
  // Enough heads to fill a card, where a block on Hopper takes a whole head and several chunks.
  append(cases, crossed({"lens=322,0,130x17 hk=4 hv=8 k=128 data=slow with=h0,dht grad=1"},
                        {"dtype=bf16", "dtype=fp16"}));
  return cases;
}

}  // namespace

Rules gdn_rules() {
  return {.fills = {"normal", "no_decay", "slow", "medium", "fast", "reset", "small_beta",
                    "repeated", "aligned", "faint", "tiny"},
          .fill = fill,
          .axes = {float_dtypes(),
                   head_groups("hv", "hk"),
                   head_dims(),
                   {"l2norm=0", "l2norm=1"},
                   {"", "", "", "scale=1"},
                   {"", "", "with=h0", "with=dht", "with=h0,dht"}},
          .row_width =
              [](const Choice& choice) {
                const int64_t k = choice.number("k");
                return choice.number("hv") * std::max(k, choice.number("v", k));
              },
          .allows = allows,
          .problems = 140,
          .slim = "hv=1 k=8 with=h0,dht",
          .sweeps = sweeps,
          .named_cases = named_cases};
}

}  // namespace seamcheck::cases
