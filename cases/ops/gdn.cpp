// Most fills decay slowly: under fast gates a lost or leaked state is gone before it shows.
#include <cmath>
#include <map>

#include "cases/rules.hpp"

namespace seamcheck::cases {
namespace {

// Under data=small_updates, this many tokens write the state. After them it changes by less than
// half a step of bf16 in a whole chunk, so a state that is held in bf16 stays as it is.
constexpr int64_t kWritingTokens = 64;
constexpr double kSmallGate = -0.35 * 0x1p-8 / 64;
constexpr double kSmallBeta = 0x1p-14;

// A channel's gate is the mean's times a power of two of its own, from `least` to `most`. By
// default some channels forget at once and others last for thousands of tokens, as in a model.
std::pair<int, int> channel_exponents(const Case& c) {
  if (c.problem.word("g_per") == "head" || c.data == "fast" || c.data == "small_updates") return {};
  return c.data == "slow" || c.data == "medium" ? std::pair{-2, 2} : std::pair{-5, 8};
}

RowFill gate_fill(const Case& c) {
  static const std::map<std::string, double> means = {
      {"no_decay", 0},       {"repeated", 0}, {"slow", -0.001},
      {"medium", -0.05},     {"fast", -9},    {"small_updates", kSmallGate},
      {"reflecting", -0.001}};
  const auto named = means.find(c.data);
  const double mean = named == means.end() ? -0.01 : named->second;
  return [mean, exponents = channel_exponents(c), floor = c.problem.real("g_floor"),
          resets = c.data == "reset", zeros = c.data == "zeros"](Row& row) {
    constexpr double kReset = -1000;
    const auto [least, most] = exponents;
    const Random rates = row.of("rates", 0, row.head);
    // These are the heads, or the channels of one head.
    for (std::size_t i = 0; i < row.values.size(); ++i) {
      const Random random = row.own[i];
      const double rate =
          std::ldexp(mean, least + static_cast<int>(rates[i].below(most - least + 1)));
      const bool is_reset = resets && random[0].below(24) == 0;
      row.values[i] = is_reset ? kReset : 0.0 + rate * (0.5 + random.uniform());
      if (zeros && random[1].below(4) == 0) row.values[i] = 0;
      if (floor < 0) row.values[i] = std::max(row.values[i], floor);
    }
  };
}

// Past beta = 1 a write overshoots, so the state's transition has a negative eigenvalue. At 2 it is
// a reflection, which damps no error.
RowFill overshooting_beta_fill(const Case& c) {
  return rounded_fill(c, [least = c.data == "reflecting" ? 1.75 : 0.0](Row& row) {
    for (std::size_t head = 0; head < row.values.size(); ++head) {
      const Random random = row.own[head];
      row.values[head] = random[0].below(8) == 0 ? 2 : least + (2 - least) * random.uniform();
    }
  });
}

RowFill beta_fill(const Case& c) {
  if (c.data == "overshoot" || c.data == "reflecting") return overshooting_beta_fill(c);
  if (c.data == "aligned") return normal_fill(0, 1);
  return rounded_fill(c, [top = c.data == "small_beta" ? 0.01 : 1.0,
                          small = c.data == "small_updates", zeros = c.data == "zeros"](Row& row) {
    for (std::size_t head = 0; head < row.values.size(); ++head) {
      row.values[head] = top * (0.02 + 0.98 * row.own[head].uniform());
      if (small && row.position >= kWritingTokens) row.values[head] = kSmallBeta;
      // The ends of its range, exactly.
      if (const int64_t end = row.own[head][0].below(8); zeros && end < 2)
        row.values[head] = static_cast<double>(end);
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
  if (c.data == "zeros" && input.has_tokens() && input.storage == Storage::data) {
    // l2norm multiplies the gradient of a zero row by 1000, which must still fit fp16.
    const bool is_direction = input.name == "q" || input.name == "k";
    return with_zero_rows(input, is_direction ? direction_fill(c) : normal_fill(0.25));
  }
  if (c.data == "small_updates" && input.is_gradient()) {
    return normal_fill(input.has_tokens() ? 0x1p-8 : 8);  // The same for the state's gradient.
  }
  if (c.data == "large" && (input.name == "v" || input.name == "h0")) {
    return normal_fill(large_scale(c, 64));
  }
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
                                    "hk=2 hv=3 expect=refuse",
                                    "lens=67,3 hv=1 k=16 with=h0,dht grad=1 probe=split"};
  if (tier == Tier::smoke) return cases;
  append(cases, crossed({"lens=1031,37 hk=2 k=16 data=slow with=h0,dht grad=1"},
                        {"cp=1", "cp=2 scheme=all_to_all", "cp=8 partition=contiguous"}));
  // More sequences and heads than a card has multiprocessors.
  cases.emplace_back("lens=5x45,0,70,131 hv=3 k=128 with=h0,dht grad=1");
  if (tier == Tier::standard) return cases;
  append(cases, crossed({"lens=1021,1,515 hk=16 hv=48 k=128 l2norm=1 with=h0,dht grad=1",
                         "lens=8191 hk=2 hv=8 k=128 l2norm=1 data=slow grad=1"},
                        {"cp=1", "cp=2 scheme=all_to_all", "cp=8 partition=contiguous"}));
  // Kimi Linear and Olmo Hybrid.
  append(cases, crossed({"lens=1021,1,515 l2norm=1 with=h0,dht grad=1"},
                        {"hk=32 hv=32 k=128 g_per=channel",
                         "hk=8 hv=8 k=128 g_per=channel cp=4 g_floor=-5",
                         "hk=30 hv=30 k=96 v=192 data=overshoot cp=2"}));
  append(cases, {"lens=2x70000 hv=1 k=8 with=h0,dht grad=1",
                 // Three batches of sequences, the first of them all empty.
                 "lens=0x1030,70,1x1100 hv=1 k=128 with=h0,dht grad=1",
                 // v and o pass 2^31 elements.
                 "format=bshd lens=2048x65 hk=1 hv=64 k=8 v=256 sample=16"});
  return cases;
}

// Very long, very many and very large, in slim shapes.
std::vector<std::string> range_cases() {
  std::vector<std::string> cases = crossed(
      {"hv=1 k=16"},
      {"lens=8209 data=small_updates l2norm=1", "lens=8209 data=small_updates with=h0,dht grad=1",
       "lens=4211,3 data=slow with=h0,dht grad=1 dtype=fp16",
       "lens=8209 data=slow cp=2 format=bshd", "lens=1x2100,0,5 with=h0,dht grad=1"});
  cases.emplace_back("lens=19,3 hk=132 hv=264 k=8 with=h0,dht grad=1");
  return cases;
}

// Kernels branch on each small size, and on values, so each meets enough tokens to matter.
std::vector<std::string> branch_cases() {
  std::vector<std::string> cases = at_each_short_length("hv=2 k=32 l2norm=1 with=h0,dht grad=1");
  append(cases, crossed({"lens=70,9 k=16 grad=1"}, each_of("hv", 1, 8)));
  append(cases, crossed({"lens=199,9 hv=1 v=16 grad=1"}, each_of("k", 16, 256, 16)));
  append(cases, crossed({"lens=70,9 hv=1 k=16 grad=1"}, each_of("v", 16, 256, 16)));
  append(cases, crossed(axis_of("data", {"no_decay", "medium", "fast", "reset", "small_beta",
                                         "repeated", "aligned", "faint", "tiny", "large", "zeros"}),
                        crossed({"lens=261,37 hv=2 grad=1"},
                                {"k=16 l2norm=1 dtype=fp16", "k=16 with=h0,dht cp=2",
                                 "k=128 l2norm=1 with=h0,dht"})));
  return cases;
}

std::vector<std::string> relative_cases() {
  const std::string kda = "g_per=channel with=h0,dht grad=1 ";
  // The real sizes. At the floor, a kernel's factored decays are as large as they get.
  std::vector<std::string> cases =
      crossed({kda + "lens=197,37 k=128 l2norm=1"},
              {"hv=2", "hv=1 dtype=fp16 data=slow", "hv=1 data=fast", "hv=1 data=fast g_floor=-5",
               "hv=1 data=reset g_floor=-5"});
  append(cases, crossed({"lens=197,37 hv=1 k=96 v=192 l2norm=1 with=h0,dht grad=1"},
                        {"data=overshoot", "data=reflecting dtype=fp16"}));
  append(cases, crossed({kda + "hv=1 k=16"},
                        {"lens=261,37 data=large", "lens=261,37 data=zeros l2norm=1 dtype=fp16",
                         "lens=4211,3", "lens=1x700,0,5", "lens=46,22,10 probe=history"}));
  append(cases, over_all_shardings({kda + "lens=139,0,5,42 hk=4 hv=4 k=8"},
                                   {"all_to_all", "state_passing"}));
  append(cases, crossed(crossed({"hv=2 k=16 with=h0,dht grad=1 probe=split"},
                                {"data=slow", "g_per=channel l2norm=1"}),
                        {"lens=131,2,70", "lens=67,67 format=bshd dtype=fp16",
                         "lens=70,9 format=sbhd sp=2", "lens=70,0,1 cp=2"}));
  // As in decoding, at the real head size.
  cases.emplace_back("lens=69 hv=1 k=128 l2norm=1 with=h0 probe=split");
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
  // Hopper's gradients take two chunks at a time, and keep a sequence's outer states only if they
  // are given. A key head's first two value heads, and its first four, are treated apart.
  append(cases, crossed({"lens=127,128,129,64,193,257 k=128 l2norm=1 data=slow grad=1"},
                        {"hk=2 hv=10", "hk=2 hv=6 with=h0 format=bshd", "hv=1 with=dht",
                         "hk=1 hv=5 with=dht dtype=fp16"}));
  append(cases, branch_cases());
  append(cases, range_cases());
  append(cases, relative_cases());
  return cases;
}

}  // namespace

Rules gdn_rules() {
  const std::vector<std::string> fills = {"normal",  "no_decay", "slow",       "medium",
                                          "fast",    "reset",    "small_beta", "repeated",
                                          "aligned", "faint",    "tiny"};
  const auto axes = [](const CoveringAxis& sizes) -> std::vector<CoveringAxis> {
    return {float_dtypes(),
            head_groups("hv", "hk"),
            sizes,
            {"l2norm=0", "l2norm=1"},
            {"", "", "", "scale=1"},
            {"", "", "with=h0", "with=dht", "with=h0,dht"}};
  };
  Variant kda{axes({"k=8", "k=16", "k=16", "k=16 v=24", "k=32", "k=64 v=16", "k=64", "k=128"}),
              fills, 36};
  kda.axes.push_back({"g_per=channel", "g_per=channel", "g_per=channel g_floor=-5"});
  Variant negative_eigenvalues{
      axes({"k=8 v=16", "k=16 v=32", "k=32 v=64", "k=16"}), {"overshoot", "reflecting"}, 12};
  negative_eigenvalues.axes.push_back({"", "", "g_per=channel"});
  return {.fills = fills,
          .named_fills = {"small_updates", "large", "zeros", "overshoot", "reflecting"},
          .fill = fill,
          .axes = axes(head_dims()),
          .row_width =
              [](const Choice& choice) {
                const int64_t k = choice.number("k");
                return choice.number("hv") * std::max(k, choice.number("v", k));
              },
          .allows = allows,
          .problems = 140,
          .slim = "hv=1 k=8 with=h0,dht",
          .sweeps = sweeps,
          .named_cases = named_cases,
          .variants = {kda, negative_eigenvalues}};
}

}  // namespace seamcheck::cases
