// The budgets of the generated cases are small, so that short sequences take the sparse path.
#include <algorithm>
#include <numeric>

#include "cases/rules.hpp"

namespace seamcheck::cases {
namespace {

// Neighbouring rows share about 0.9 of their selections (Jaccard) if one choice in this many is
// drawn again at each step.
constexpr int64_t kDriftPeriod = 19;

std::vector<int64_t> random_blocks(const Row& row, int64_t candidates, int64_t count) {
  // Floyd's sampling: no id twice, in time that does not grow with the candidates.
  std::vector<bool> taken(candidates);
  std::vector<int64_t> ids;
  for (int64_t last = candidates - count; last < candidates; ++last) {
    const int64_t drawn = row.own[last].below(last + 1);
    ids.push_back(taken[drawn] ? last : drawn);
    taken[ids.back()] = true;
  }
  return ids;
}

std::vector<int64_t> drifting_blocks(const Row& row, int64_t candidates, int64_t count) {
  const Random sequence = row.of("drift", 0, 0);
  std::vector<std::pair<uint64_t, int64_t>> ranked(candidates);
  for (int64_t id = 0; id < candidates; ++id) {
    const Random block = sequence[id];
    ranked[id] = {block[(row.position + block.below(kDriftPeriod)) / kDriftPeriod].bits(), id};
  }
  std::nth_element(ranked.begin(), ranked.begin() + count, ranked.end());
  std::vector<int64_t> ids(count);
  for (int64_t i = 0; i < count; ++i) ids[i] = ranked[i].second;
  std::sort(ids.begin(), ids.end());
  return ids;
}

RowFill blocks_fill(const Case& c) {
  return [block_size = c.problem.integer("block_size"), correlated = c.data == "correlated",
          holes = c.data == "holes"](Row& row) {
    const int64_t candidates = (row.position + 1) / block_size;
    const int64_t count = std::min(candidates, std::ssize(row.values));
    const auto ids = (correlated ? drifting_blocks : random_blocks)(row, candidates, count);
    std::fill(std::copy(ids.begin(), ids.end(), row.values.begin()), row.values.end(), -1);
    if (!holes) return;
    const Random random = row.own[-1];
    for (int64_t slot = 0; slot < std::ssize(row.values); ++slot) {
      if (random[slot][0].below(3) == 0) row.values[slot] = -1;
      std::swap(row.values[slot], row.values[random[slot].below(slot + 1)]);
    }
  };
}

// Each channel is drawn again now and then, at a phase of its own.
void drifting_query(Row& row) {
  constexpr int64_t kPeriod = 700;
  const Random head = row.of("drift", 0, row.head);
  for (std::size_t i = 0; i < row.values.size(); ++i) {
    row.values[i] = head[i][(row.position + head[i].below(kPeriod)) / kPeriod].normal();
  }
}

RowFill indexer_fill(const Case& c, const TensorSpec& input, bool is_query) {
  if (c.data == "zeros") return with_zero_rows(input, normal_fill());
  if (c.data == "large") return normal_fill(large_scale(c, 256));
  if (c.data == "correlated" && is_query) return drifting_query;
  if (c.data == "integers") {
    return [](Row& row) {
      for (std::size_t i = 0; i < row.values.size(); ++i) {
        row.values[i] = static_cast<double>(row.own[i].below(3) - 1);
      }
    };
  }
  if (c.data == "planted") {
    return [is_query](Row& row) {
      row.set_normal(row.own, 0.25, is_query || row.own[-1].below(8) == 0 ? 1 : 0);
    };
  }
  if ((c.data == "equal" || c.data == "clustered") && !is_query) {
    return [spread = c.data == "equal" ? 0 : 0x1p-6](Row& row) {
      const Random centre = row.of("centre", 0, 0);
      for (std::size_t i = 0; i < row.values.size(); ++i) {
        row.values[i] = centre[i].normal() + spread * row.own[i].normal();
      }
    };
  }
  return normal_fill();
}

// They have either sign, so a score may be below the 0 that would otherwise do for a masked one.
RowFill head_weight_fill(const Case& c, const TensorSpec& input) {
  if (c.data == "integers" || c.data == "zeros") return indexer_fill(c, input, true);
  if (c.data != "negative") return rounded_fill(c, normal_fill());
  return rounded_fill(c, [](Row& row) {
    for (std::size_t i = 0; i < row.values.size(); ++i)
      row.values[i] = -0.25 - row.own[i].uniform();
  });
}

RowFill norm_weight_fill(const Case& c) { return rounded_fill(c, normal_fill(0.25)); }

CoveringAxis block_sizes() { return axis_of("block_size", {"4", "4", "4", "4", "1", "3", "16"}); }
CoveringAxis index_dims() { return axis_of("di", {"8", "16", "16", "64", "80", "128", "256"}); }
CoveringAxis budgets() { return axis_of("topk", {"1", "2", "3", "8", "17"}); }

// The real budget ends at length 2051. Past it, the sparse and dense results differ.
std::vector<std::string> real_budget_cases(const std::string& sizes) {
  return crossed({sizes}, {"lens=2051", "lens=2052 format=bshd cp=2", "lens=3,2307 cp=2 sp=2"});
}

// Fast kernels take over at the real head size and block size, and share one list of blocks among
// as many queries as the head ratio allows. Thin selections make that list short and ragged, and
// thick ones make it the whole prefix.
std::vector<std::string> real_head_cases() {
  const std::string real = "d=256 grad=1";
  std::vector<std::string> cases = crossed(
      crossed({"lens=151,2,46 " + real}, {"hq=24 hkv=2", "hq=12", "hq=6 dtype=fp16", "hq=3"}),
      {"topk=1 data=holes", "topk=3", "topk=12 data=correlated", "topk=30"});
  append(cases, crossed(crossed({"lens=389 hq=3 topk=20 " + real}, {"dtype=bf16", "dtype=fp16"}),
                        axis_of("data", attention_fills())));
  append(cases, over_all_shardings({"lens=205,0,5,42 hq=6 topk=7 " + real}, {"auto"}));
  append(cases, crossed({"lens=133,70 hq=12 topk=5 " + real},
                        {"probe=isolation", "probe=causality", "probe=repeat deterministic=1"}));
  append(cases, crossed({"lens=23,1 topk=2 " + real},
                        {"hq=1", "hq=5", "hq=128", "hq=129", "hq=3 scale=-0.05"}));
  append(cases, crossed({"lens=389,70 topk=40 deterministic=1 " + real},
                        {"hq=12", "hq=12 hkv=2 probe=repeat"}));
  cases.push_back("lens=3,1,2 hq=12 " + real);
  append(cases,
         crossed({"lens=133,5 hq=3 topk=5 " + real}, {"softcap=1.5", "with=sinks data=holes"}));
  return cases;
}

// DeepSeek's sparse attention selects single tokens, by weighted heads.
std::vector<std::string> weighted_select_cases() {
  const std::string dsa = "with=weights block_size=1 ";
  std::vector<std::string> cases = crossed({dsa + "lens=139,5 di=16 topk=9"}, each_of("hi", 1, 8));
  append(cases, crossed(axis_of("data", {"negative", "large", "zeros"}),
                        {dsa + "lens=261,37 hi=8 di=16 topk=9",
                         dsa + "lens=261,37 hi=8 di=16 topk=33 dtype=fp16 cp=2"}));
  append(cases, over_all_shardings({dsa + "lens=139,0,5,42 hi=8 di=16 topk=9"}, {"auto"}));
  // The real sizes: the heads, the budget, and both.
  append(cases, crossed({dsa}, {"lens=139,5 hi=64 di=128 topk=17",
                                "lens=139,5 hi=32 di=128 topk=17 dtype=fp16 cp=2",
                                "lens=2307 hi=8 di=16 topk=2048 data=negative",
                                "lens=2069 hi=64 di=128 topk=2048"}));
  return cases;
}

// Each of these sweeps has every small size, each fill on enough tokens to matter, and the ends of
// the ranges in slim shapes.

std::vector<std::string> compress_sweeps() {
  const std::string slim = "di=16 rope_dim=8 ";
  std::vector<std::string> cases = at_each_short_length(slim);
  append(cases, crossed({slim + "lens=139,5"}, each_of("block_size", 1, 9)));
  append(cases, crossed({"lens=70,9 di=64"}, each_of("rope_dim", 0, 64, 8)));
  append(cases, crossed({"lens=70,9 rope_dim=8"}, each_of("di", 8, 256, 8)));
  append(cases, crossed(axis_of("data", {"offset", "faint", "large", "zeros"}),
                        {"lens=261,37", "lens=261,37 dtype=fp16 cp=2"}));
  append(cases, crossed({slim}, {"lens=66051,3 block_size=1", "lens=131101 cp=2 format=bshd",
                                 "lens=1031 block_size=128", "lens=1x4100,0,5 block_size=1"}));
  return cases;
}

std::vector<std::string> select_sweeps() {
  std::vector<std::string> cases =
      over_several_tiles(crossed(index_dims(), {"block_size=1 topk=70"}));
  append(cases, at_each_short_length("hi=2 di=16 block_size=1 topk=3"));
  const std::string pack = "lens=139,5 di=16 ";
  append(cases, crossed({pack + "topk=3"}, each_of("block_size", 1, 9)));
  append(cases, crossed({pack + "topk=3"}, each_of("hi", 1, 8)));
  append(cases, crossed({pack}, each_of("topk", 1, 17)));
  append(cases,
         crossed(axis_of("data", {"integers", "equal", "clustered", "planted", "large", "zeros"}),
                 {"lens=261,37 topk=9", "lens=261,37 topk=33 dtype=fp16 cp=2"}));
  append(cases,
         crossed({"di=16"}, {"lens=8209 hi=1 topk=8", "lens=2307 hi=1 block_size=1 topk=2048",
                             "lens=139,5 hi=64 topk=3", "lens=1031 block_size=128 topk=2",
                             "lens=1x4100,0,5 hi=1 block_size=1 topk=1"}));
  append(cases, weighted_select_cases());
  return cases;
}

std::vector<std::string> sparse_attention_sweeps() {
  std::vector<std::string> cases =
      over_several_tiles(crossed(attention_head_dims(), {"hq=3 topk=35 grad=1"}));
  const std::string slim = "d=16 grad=1 ";
  append(cases, at_each_short_length(slim + "hq=2 topk=2"));
  append(cases, crossed({slim + "lens=139,5 hq=1 topk=3"}, each_of("block_size", 1, 9)));
  append(cases, crossed({slim + "lens=139,5 hq=1 data=holes"}, each_of("topk", 1, 17)));
  append(cases, crossed({slim + "lens=70,9 topk=3"}, each_of("hq", 1, 16)));
  // With holes, a list that is longer than the whole pack has ids in slots past every key.
  append(cases, crossed(crossed(axis_of("data", {"holes", "correlated", "counting", "zeros"}),
                                {slim + "lens=139,37 hq=2", slim + "lens=61 hq=1 dtype=fp16"}),
                        {"topk=9", "topk=512", "topk=512 block_size=1 cp=2"}));
  append(cases,
         crossed({slim + "hq=1"},
                 {"lens=4211 topk=8 data=holes", "lens=2307 block_size=1 topk=2048 data=edges",
                  "lens=643 data=large dtype=fp16", "lens=643 data=large",
                  "lens=1031 block_size=128 topk=2", "lens=1x4100,0,5 block_size=1 topk=1"}));
  // DeepSeek's heads: each with its own key, and all on one latent key.
  append(cases, crossed({"lens=101,5 block_size=1 topk=33 grad=1"},
                        {"hq=2 hkv=2 d=192 dv=128", "hq=4 d=576 dv=512 cp=2"}));
  return cases;
}

std::vector<std::string> layer_sweeps() {
  const std::string slim = "hq=1 d=16 hi=2 di=16 rope_dim=8 grad=1 ";
  std::vector<std::string> cases = at_each_short_length(slim + "topk=2");
  append(cases, crossed({slim + "lens=139,5 topk=3"}, each_of("block_size", 1, 9)));
  append(cases,
         crossed({slim}, {"lens=4211 topk=8", "lens=261,37 topk=9 data=zeros",
                          "lens=139,37 topk=512", "lens=643 topk=128 data=large dtype=fp16",
                          "lens=643 topk=128 data=large", "lens=1x4100,0,5 block_size=1 topk=1"}));
  return cases;
}

}  // namespace

Rules qsa_compress_rules() {
  return {.fills = {"normal", "offset", "faint"},
          .named_fills = {"large", "zeros"},
          .fill =
              [](const Case& c, const TensorSpec& input) {
                if (input.name == "weight") return norm_weight_fill(c);
                if (c.data == "zeros") return with_zero_rows(input, normal_fill());
                if (c.data == "large")
                  return normal_fill(large_scale(c, 4096), 4 * large_scale(c, 4096));
                // Faint keys have a mean square near eps.
                return normal_fill(c.data == "faint" ? 0x1p-9 : 1, c.data == "offset" ? 2 : 0);
              },
          .axes = {float_dtypes(),
                   {"di=128", "di=128", "di=64", "di=16 rope_dim=8", "di=24 rope_dim=0",
                    "di=80 rope_dim=32", "di=256"},
                   block_sizes(),
                   {"", "", "rope_theta=10000 eps=0.001"}},
          .row_width = [](const Choice& choice) { return choice.number("di"); },
          .problems = 60,
          .slim = "di=8 rope_dim=8 block_size=2",
          .sweeps = compress_sweeps,
          .named_cases =
              [](Tier tier) {
                std::vector<std::string> cases = {
                    "lens=37,1,70,31 cp=2 sp=2", "di=32 expect=refuse", "rope_dim=7 expect=refuse"};
                // Positions that neither bf16, fp16 nor TF32 can hold.
                if (tier != Tier::smoke) {
                  append(cases, crossed({"lens=16421 di=16 rope_dim=16"},
                                        {"block_size=4", "block_size=3 cp=2"}));
                }
                if (tier == Tier::full) append(cases, {"lens=262147 cp=8", "lens=5x70000"});
                return cases;
              }};
}

Rules qsa_select_rules() {
  const std::vector<std::string> fills = {"normal",    "integers", "equal",
                                          "clustered", "planted",  "correlated"};
  Variant weighted{{float_dtypes(),
                    axis_of("hi", {"1", "3", "4", "8", "16"}),
                    index_dims(),
                    axis_of("block_size", {"1", "1", "1", "4"}),
                    budgets(),
                    {"with=weights"}},
                   fills,
                   21};
  weighted.fills.emplace_back("negative");
  return {
      .fills = fills,
      .named_fills = {"large", "zeros", "negative"},
      .fill =
          [](const Case& c, const TensorSpec& input) {
            if (input.name == "weights") return head_weight_fill(c, input);
            return indexer_fill(c, input, input.name == "q");
          },
      .axes = {float_dtypes(), axis_of("hi", {"1", "3", "4", "4"}), index_dims(), block_sizes(),
               budgets()},
      .row_width = [](const Choice& choice) { return choice.number("hi") * choice.number("di"); },
      .problems = 90,
      .slim = "hi=1 di=8 block_size=1 topk=1",
      .sweeps = select_sweeps,
      .named_cases =
          [](Tier tier) {
            // modelscope/mcore-bridge#184.
            std::vector<std::string> cases = {"format=sbhd lens=64 sp=2 topk=3"};
            // More candidates than a fused kernel holds on chip, with ties at the cut-off.
            cases.emplace_back("lens=901 block_size=1 topk=40 hi=1 data=integers");
            if (tier == Tier::smoke) return cases;
            append(cases, real_budget_cases("hi=2 di=16"));
            // Thousands of candidates within a hair of the cut-off.
            append(cases, crossed({"lens=4400 block_size=1 topk=8 hi=1 di=8"},
                                  {"data=clustered", "data=equal probe=repeat deterministic=1"}));
            // The real budget and head size, with a fused kernel's lists full more than once.
            append(cases, crossed({"block_size=1"},
                                  {"lens=3,1301 cp=2 dtype=fp16", "lens=1301 hi=1 data=equal",
                                   "lens=1301 hi=2 cp=2 partition=striped data=integers"}));
            // Large indexers, whose tiles of queries and of keys cross sequences.
            append(cases, crossed({"di=256 topk=17"},
                                  {"lens=1031,0,70,300 hi=16", "lens=1100,300 hi=4 format=bshd"}));
            if (tier == Tier::standard) return cases;
            append(cases, crossed({"lens=32767 sample=256", "lens=8191,4099 cp=4"},
                                  {"data=normal", "data=clustered", "data=correlated"}));
            append(cases, {"lens=9x70000 di=8 topk=1", "lens=30011 block_size=1 hi=1 sample=64"});
            // Ties at the cut-off, in rows of more scores than a block holds in registers.
            cases.emplace_back("lens=20011 block_size=1 hi=1 di=8 data=integers sample=64");
            cases.emplace_back(
                "lens=8191,2053 with=weights hi=64 block_size=1 topk=2048 cp=4 sample=64");
            return cases;
          },
      .variants = {weighted}};
}

Rules qsa_attention_rules() {
  std::vector<std::string> fills = attention_fills();
  append(fills, {"holes", "correlated"});
  const std::vector<CoveringAxis> axes = {
      float_dtypes(), head_groups("hq", "hkv"),  attention_head_dims(), block_sizes(),
      budgets(),      {"", "", "", "scale=0.05"}};
  Variant with_options{axes, fills, 20};
  with_options.axes.push_back(softcaps_and_sinks());
  return {
      .fills = fills,
      .named_fills = attention_named_fills(),
      .fill =
          [](const Case& c, const TensorSpec& input) {
            return input.name == "blocks" ? blocks_fill(c) : attention_fill(c, input);
          },
      .axes = axes,
      .row_width = attention_row_width,
      .problems = 100,
      .slim = "hq=1 d=8 block_size=1 topk=1",
      .sweeps = sparse_attention_sweeps,
      .named_cases =
          [](Tier tier) {
            std::vector<std::string> cases = {"format=sbhd lens=64 sp=2 topk=3 grad=1",
                                              "lens=37,1,70,31 topk=4",
                                              "hq=3 hkv=2 topk=3 expect=refuse"};
            append(cases, crossed({"lens=141,1,38 d=256 topk=9 grad=1"},
                                  {"hq=12 cp=2", "hq=3 dtype=fp16 data=holes"}));
            if (tier == Tier::smoke) return cases;
            append(cases, real_head_cases());
            append(cases, real_budget_cases("hq=1 d=16 data=counting"));
            cases.emplace_back("lens=2113 hq=1 d=16 data=holes grad=1");
            if (tier == Tier::standard) return cases;
            append(cases, crossed({"lens=2309,7 d=256 grad=1"},
                                  {"hq=24 hkv=2 data=correlated", "hq=12 cp=2", "hq=6 cp=2 sp=2",
                                   "hq=3 cp=8 data=counting"}));
            append(cases,
                   {"lens=32767 hq=24 hkv=2 d=256 sample=32", "lens=9x70000 d=8 topk=1 grad=1"});
            // Neighbouring queries select thousands of different blocks between them.
            cases.emplace_back("lens=7001 hq=1 d=16 block_size=1 topk=512 grad=1 sample=16");
            // Each resident block takes many tiles, of which some are idle or have no list.
            cases.emplace_back("lens=2001,1x300,0,700 hq=14 hkv=2 d=256 topk=3 data=holes grad=1");
            // Lists too long to be merged in one batch, for tiles and for blocks of keys.
            append(cases, crossed({"lens=20011 hq=3 grad=1 sample=16"}, {"d=16", "d=256"}));
            // More blocks than 16 bits can number.
            cases.emplace_back("lens=262403 hq=1 d=256 topk=8 grad=1 sample=16");
            cases.emplace_back("lens=2309,7 hq=16 d=576 dv=512 block_size=1 topk=2048 sample=32");
            return cases;
          },
      .variants = {with_options}};
}

Rules qsa_rules() {
  return {
      .fills = {"normal", "counting", "planted", "correlated"},
      .named_fills = {"large", "zeros"},
      .fill =
          [](const Case& c, const TensorSpec& input) {
            if (input.axis == Axis::shared) return norm_weight_fill(c);
            if (input.name.starts_with("index_"))
              return indexer_fill(c, input, input.name == "index_q");
            return attention_fill(c, input);
          },
      .axes = {float_dtypes(),
               {"hq=1", "hq=4 hkv=2", "hq=3", "hq=12"},
               axis_of("d", {"16", "16", "64", "256"}),
               {"hi=4 di=128", "hi=2 di=16 rope_dim=8", "hi=1 di=64"},
               block_sizes(),
               budgets()},
      .row_width =
          [](const Choice& choice) {
            return std::max(attention_row_width(choice), choice.number("hi") * choice.number("di"));
          },
      .problems = 50,
      .slim = "hq=1 d=8 hi=1 di=8 rope_dim=8 block_size=1 topk=1",
      .sweeps = layer_sweeps,
      .named_cases =
          [](Tier tier) {
            // modelscope/mcore-bridge#184: the indexer must see the whole sequence.
            std::vector<std::string> cases =
                crossed({"lens=61,64 topk=3 grad=1"},
                        {"format=sbhd sp=2", "format=sbhd sp=4", "format=thd cp=2 sp=2"});
            if (tier == Tier::smoke) return cases;
            append(cases, real_budget_cases("hq=1 d=16 hi=2 di=16 rope_dim=8 data=counting"));
            if (tier == Tier::standard) return cases;
            append(cases, crossed({"lens=2563,5 hq=24 hkv=2 d=256 grad=1"}, {"cp=1", "cp=4 sp=2"}));
            return cases;
          }};
}

}  // namespace seamcheck::cases
