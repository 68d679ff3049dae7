#include <algorithm>
#include <array>
#include <cmath>

#include "cases/rules.hpp"

namespace seamcheck::cases {
namespace {

// Channel 0 adds to a key's score with every query. It lowers all keys of a sunken or a buried row
// alike, and raises one key in eight of a spiked one.
RowFill biased_fill(const Case& c, bool is_key) {
  constexpr double kScore = 100;  // Past the range of exp() in fp32.
  // Its square is past the range of fp16, and past the finite numbers that stand in for -inf.
  constexpr double kBuriedRoot = 320;
  const double scale = std::max(std::abs(c.problem.real("scale")), 0x1p-6);
  const double root = c.data == "buried" ? kBuriedRoot : std::sqrt(kScore / scale);
  const bool sunken = c.data != "spiked";
  return [=](Row& row) {
    row.set_normal(row.own);
    if (!is_key) {
      row.values[0] = root;
    } else {
      row.values[0] = sunken ? -root : (row.own[-1].below(8) == 0 ? root : 0);
    }
  };
}

RowFill query_fill(const Case& c) {
  if (c.data == "counting" || c.data == "edges") return normal_fill(0);
  if (c.data == "large") return normal_fill(0x1p-4);  // So that every key has nearly full weight.
  if (c.data != "peaked" && c.data != "ahead") return normal_fill();
  // Each query favours the key at its own position, or the next one, which a causal mask hides.
  const int64_t group = std::max<int64_t>(c.problem.integer("hq") / c.problem.integer("hkv"), 1);
  return [group, ahead = c.data == "ahead" ? 1 : 0](Row& row) {
    row.set_normal(row.of("k", row.position + ahead, row.head / group));
  };
}

// With q = 0 the output counts the keys that a row sees, by position.
void one_hot(Row& row) {
  std::fill(row.values.begin(), row.values.end(), 0);
  row.values[(row.position + 3 * row.sequence + 5 * row.head) % row.values.size()] = 1;
}

// The same for the two keys at each edge of a chunk alone, so that the counts stay small enough for
// 16 bits however long the row is.
void one_hot_at_edges(Row& row) {
  constexpr int64_t kChunk = 512;
  std::ranges::fill(row.values, 0);
  const int64_t past_edge = (row.position + 1) % kChunk;
  const int64_t count = (row.position + 1) / kChunk * 2 + past_edge;
  if (past_edge < 2) row.values[(count + row.head) % row.values.size()] = 1;
}

// A sink matters where it is near its row's lse. Among sharp ones, some take a row's whole weight.
RowFill sink_fill(const Case& c) {
  const double mean = c.data == "spiked" ? 100 : (c.data == "sunken" ? -100 : 2);
  return rounded_fill(c, normal_fill(c.data == "sharp" ? 60 : 1.5, mean));
}

// Each sequence has one kind of mask: chunked, causal by blocks, a prefix that is seen whole, or a
// range of its own in each row, which may be empty or miss the other masks. Under data=prefix all
// have the third, which is as much work as a causal mask.
RowFill key_range_fill(const Case& c) {
  return [lengths = c.problem.keys().lengths, prefix = c.data == "prefix"](Row& row) {
    const Random random = row.root.named("masks")[row.sequence];
    const int64_t size = std::array{5, 33, 64, 128}[random[0].below(4)];
    const int64_t p = row.position;
    const int64_t chunk = p / size * size;
    const int64_t first = row.own[0].below(lengths[row.sequence] + 1);
    const int64_t count = row.own[1].below(lengths[row.sequence] + 1 - first);
    const std::array<std::array<int64_t, 2>, 5> kinds = {{{chunk, chunk + size},
                                                          {0, chunk + size},
                                                          {0, std::max(size, p + 1)},
                                                          {p - size, p + 3},
                                                          {first, first + count}}};
    std::ranges::copy(kinds[prefix ? 2 : random[1].below(std::ssize(kinds))], row.values.begin());
  };
}

// Each option past several tiles at the head sizes of its models, and under every sharding.
std::vector<std::string> option_cases() {
  std::vector<std::string> cases = over_several_tiles(
      crossed({"d=64 grad=1", "d=128 causal=1 grad=1", "d=256 causal=1 window_left=100 grad=1"},
              {"softcap=30 data=sharp", "with=sinks", "with=key_range"}));
  append(cases, over_all_shardings({"lens=139,5,42 hq=8 hkv=4 d=8 causal=1 with=sinks grad=1",
                                    "lens=139,5,42 hq=4 hkv=4 d=8 softcap=2 with=key_range grad=1"},
                                   {"ring", "all_gather", "all_to_all"}));
  // Kernels split long rows among blocks, some of which find no key.
  append(cases, crossed({"lens=1,2 lens_k=2049,0 hq=4 d=64", "lens=1031 hq=2 d=16 causal=1 grad=1"},
                        {"with=sinks", "softcap=2", "with=key_range,sinks"}));
  append(cases, {"lens=131,37 with=sinks data=counting memory=broadcast grad=1",
                 "lens=293,37 d=16 with=key_range data=prefix grad=1",
                 "lens=199,131,70,139,65,9 hq=1 d=16 with=key_range data=counting grad=1"});
  // Multi-head latent attention, with its projections absorbed.
  append(cases, crossed({"lens=197,3 hq=2 hkv=1 d=576 dv=512 causal=1 grad=1"},
                        {"format=thd", "format=bshd dtype=fp16", "cp=2"}));
  return cases;
}

// Very long, very many and very large. Lopsided and slim shapes keep them cheap.
std::vector<std::string> range_cases() {
  std::vector<std::string> cases = crossed(
      {"hq=1 d=16"},
      {"lens=4099 causal=1 data=edges grad=1", "lens=2307 grad=1",
       "lens=2307 data=edges dtype=fp16", "lens=4211 causal=1 data=ahead cp=2 format=bshd",
       "lens=4211 causal=1 window_left=2048 data=edges", "lens=3 lens_k=66051 data=edges grad=1",
       "lens=1 lens_k=66051 dtype=fp16 data=offset",
       "lens=17 lens_k=16451 causal=1 grad=1 dtype=fp16", "lens=66051 lens_k=3 grad=1",
       "lens=1x4100,0,5 causal=1 grad=1"});
  append(cases, crossed({"lens=643 hq=1 d=32 data=large grad=1"},
                        {"dtype=fp16", "dtype=fp16 causal=1 cp=2", "dtype=bf16"}));
  append(cases, crossed({"lens=19,3 d=8 causal=1 grad=1"}, {"hq=264", "hq=264 hkv=264"}));
  // Bounds that wrap in 16 bits, or when a position is added in 32.
  append(cases, crossed({"lens=139 hq=1 d=16 data=counting"},
                        {"window_left=65539 window_right=65537",
                         "window_left=2147483647 window_right=2147483647"}));
  return cases;
}

// Kernels branch on each small size, and on values, so each meets enough tokens to matter.
std::vector<std::string> branch_cases() {
  std::vector<std::string> cases = at_each_short_length("hq=2 d=32 causal=1 grad=1");
  append(cases, at_each_short_length("lens_k=277 hq=4 d=32 causal=1 data=counting"));
  append(cases, crossed({"lens=70,9 d=16 causal=1 grad=1"}, each_of("hq", 1, 16)));
  append(cases, crossed({"lens=199,9 hq=1 causal=1 grad=1"}, each_of("d", 8, 256, 8)));
  append(cases, crossed({"lens=139 hq=1 d=16 causal=1 grad=1"}, each_of("window_left", 0, 8)));
  append(cases, crossed({"lens=139 hq=1 d=16 grad=1"}, each_of("window_right", 0, 8)));
  std::vector<std::string> fills = attention_fills();
  fills.emplace_back("zeros");
  append(cases, crossed(crossed(axis_of("data", fills), {"lens=261,37 hq=2 d=16 grad=1"}),
                        {"dtype=fp16", "causal=1", "causal=1 window_left=70 cp=2"}));
  return cases;
}

std::vector<std::string> named_cases(Tier tier) {
  std::vector<std::string> cases = {
      // jzhang38/EasyContext#57.
      "format=bshd lens=18 padded=18 cp=2 causal=1 grad=1 expect=refuse",
      "format=bshd lens=18 padded=20 cp=2 causal=1 grad=1",
      "hq=3 hkv=2 expect=refuse",
      "hq=2 hkv=4 expect=refuse",
      "lens=8,12 lens_k=4,16 cp=2 expect=refuse",
      "lens=37,3 causal=1 cp=2 with=sinks grad=1"};
  append(cases, {"lens=139,5 d=16 causal=1 window_left=9 softcap=2 with=sinks grad=1",
                 "lens=139,70,37,9,65 hq=1 d=16 cp=2 with=key_range grad=1"});
  // The number of keys is too near to stand for a window's open end.
  cases.emplace_back("lens=70,3 lens_k=9,5 d=16 window_left=4 grad=1");
  if (tier == Tier::smoke) return cases;
  // Long rows, where one key is below rounding unless it is counted.
  append(cases, crossed({"lens=1025 hq=1 d=32 causal=1 data=counting grad=1",
                         "lens=1031,698 hq=1 d=16 causal=1 data=ahead"},
                        {"format=bshd", "format=thd cp=4"}));
  append(cases,
         crossed({"lens=1087 hq=1 d=32 data=counting grad=1"}, {"", "window_left=512 cp=2"}));
  // Kernels take other paths for a few queries on many keys, and for large or odd head groups.
  append(cases, crossed({"lens=1,1,1 lens_k=2049,1,130", "lens=2,5,17 lens_k=1283,4,640",
                         "lens=259,3 lens_k=1,2"},
                        {"hq=8 hkv=2 d=32 data=counting", "hq=2 causal=1 grad=1",
                         "format=bshd hq=4 d=16 causal=1 window_left=128 data=counting"}));
  append(cases, crossed({"lens=35,9 d=16 causal=1 grad=1"},
                        {"hq=14 hkv=2", "hq=16", "hq=71", "hq=40 hkv=8"}));
  // A later tile's scores pass an earlier one's, by a little or past the range of exp().
  append(cases, crossed({"lens=293 hq=1 data=sharp", "lens=293 hq=1 causal=1 data=spiked"},
                        {"d=64 dtype=fp16", "d=128 dtype=bf16", "d=256 dtype=fp16"}));
  // Sums that many tiles and heads add to in a fixed order, some of which see nothing.
  append(cases, crossed({"lens=517,0,130 hq=2 hkv=1 probe=repeat",
                         "lens=700 hq=1 window_left=20 cp=2 scheme=all_gather"},
                        crossed({"causal=1 grad=1 deterministic=1"},
                                {"d=64", "d=88", "d=128", "d=192 dv=128", "d=256"})));
  cases.emplace_back("lens=35x70 hq=16 hkv=4 d=16 causal=1 grad=1");
  // Long rows may be summed in another way than short ones.
  append(cases, crossed({"lens=2101 hq=1 causal=1 grad=1"}, {"d=64", "d=200 dv=16"}));
  cases.emplace_back("lens=199,131,70,9,40 hq=8 hkv=2 d=72 with=key_range,sinks grad=1");
  // Several blocks may share the keys of a long sequence with grouped heads.
  append(cases, crossed({"lens=2101 hq=4 hkv=1 causal=1"},
                        {"d=128", "d=192 dv=128 dtype=fp16", "d=256 data=counting"}));
  if (tier == Tier::standard) return cases;
  append(cases,
         crossed({"lens=4201,33 causal=1 with=sinks", "lens=2101 data=sharp",
                  "lens=4401 causal=1 window_left=2100 data=edges", "lens=8401 cp=2 causal=1",
                  "lens=2301 lens_k=2061 causal=1", "format=bshd lens=2101x2 causal=1"},
                 {"hq=4 hkv=1 d=128 dtype=fp16", "hq=4 hkv=1 d=192 dv=128"}));
  append(cases,
         crossed({"lens=2101 hq=2 hkv=1 d=56", "lens=4301 hq=1 d=88", "lens=4301 hq=1 d=128",
                  "lens=4301 hq=1 d=192 dv=128", "lens=2101 hq=2 hkv=1 d=256"},
                 crossed({"causal=1 grad=1"}, {"", "with=key_range", "softcap=30 dtype=fp16"})));
  append(cases,
         crossed({"lens=2047,1,1031 hq=32 hkv=8 d=128", "lens=3001 hq=24 hkv=2 d=256 data=peaked",
                  "lens=8191 hq=2 d=128 data=counting"},
                 crossed({"causal=1 grad=1"}, {"format=bshd", "cp=8", "cp=2 scheme=all_gather"})));
  append(cases, {"lens=32767 hq=24 hkv=2 d=256 causal=1 cp=8 sample=32",
                 "lens=2x70000 d=16 causal=1 grad=1", "format=bshd lens=2x70000 d=16 grad=1",
                 // q and o pass 2^31 elements.
                 "format=bshd lens=16x8300 hq=64 hkv=1 d=256 causal=1 sample=64"});
  return cases;
}

std::vector<std::string> sweeps() {
  std::vector<std::string> cases;
  const std::vector<std::string> masks = {"grad=1", "grad=1 causal=1",
                                          "grad=1 causal=1 window_left=100"};
  for (const std::string& mask : masks) {
    append(cases, over_several_tiles(crossed(attention_head_dims(), {mask})));
  }
  append(cases, over_all_shardings(crossed({"lens=139,5,42 hq=8 hkv=4 d=8"}, masks),
                                   {"ring", "all_gather", "all_to_all"}));
  append(cases, branch_cases());
  append(cases, range_cases());
  append(cases, option_cases());
  return cases;
}

}  // namespace

std::vector<std::string> attention_fills() {
  return {"normal", "counting", "peaked", "ahead",  "sharp",
          "offset", "spiked",   "sunken", "buried", "tiny"};
}

std::vector<std::string> attention_named_fills() { return {"edges", "large", "zeros"}; }

RowFill attention_fill(const Case& c, const TensorSpec& input) {
  if (input.name == "sinks") return sink_fill(c);
  if (input.name == "key_range") return key_range_fill(c);
  if (c.data == "zeros") return with_zero_rows(input, normal_fill());
  if (input.is_gradient()) return gradient_fill(c);
  if (input.name == "v" && c.data == "edges") return one_hot_at_edges;
  if (input.name == "v" && c.data == "large") {
    return normal_fill(large_scale(c, 256) / 4, large_scale(c, 256));
  }
  if (c.data == "offset") return normal_fill(1, 2);
  if (input.name == "v") return c.data == "counting" ? one_hot : normal_fill();
  if (c.data == "sharp") return normal_fill(4);
  if (c.data == "spiked" || c.data == "sunken" || c.data == "buried") {
    return biased_fill(c, input.name == "k");
  }
  return input.name == "q" ? query_fill(c) : normal_fill();
}

CoveringAxis attention_head_dims() {
  return {"d=8",  "d=16",  "d=16",  "d=32",  "d=32",  "d=64",       "d=64",        "d=80",
          "d=96", "d=128", "d=160", "d=192", "d=256", "d=24 dv=40", "d=192 dv=128"};
}

CoveringAxis softcaps_and_sinks() {
  return {"softcap=1.5", "softcap=50", "with=sinks", "with=sinks", "softcap=5 with=sinks"};
}

int64_t attention_row_width(const Choice& choice) {
  return choice.number("hq") * choice.number("d");
}

Rules attention_rules() {
  const CoveringAxis masks = {"",
                              "",
                              "causal=1",
                              "causal=1",
                              "causal=1",
                              "causal=1",
                              "causal=1 align=top_left",
                              "causal=1 window_left=0",
                              "causal=1 window_left=33",
                              "window_left=3 window_right=1",
                              "window_left=64",
                              "window_right=17",
                              "causal=1 window_right=2",
                              "window_left=63 window_right=0 align=top_left"};
  const std::vector<CoveringAxis> axes = {
      float_dtypes(), head_groups("hq", "hkv"),   attention_head_dims(),
      masks,          {"", "", "", "scale=0.05"}, {"", "@keys=own"}};
  const auto variant = [&](const CoveringAxis& options, int problems) {
    Variant result{axes, attention_fills(), problems};
    result.axes.push_back(options);
    return result;
  };
  std::vector<std::string> named_fills = attention_named_fills();
  named_fills.emplace_back("prefix");
  return {.fills = attention_fills(),
          .named_fills = named_fills,
          .fill = attention_fill,
          .axes = axes,
          .row_width = attention_row_width,
          .allows =
              [](const Choice& choice) {
                return choice.text("scheme") != "all_to_all" ||
                       choice.number("hkv") % (choice.number("cp") * choice.number("sp")) == 0;
              },
          .problems = 200,
          .slim = "hq=1 d=8 causal=1",
          .sweeps = sweeps,
          .named_cases = named_cases,
          .variants = {
              variant(softcaps_and_sinks(), 50),
              variant({"with=key_range", "with=key_range", "softcap=5 with=key_range,sinks"}, 30)}};
}

}  // namespace seamcheck::cases
