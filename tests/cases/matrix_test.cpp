// Reads the matrix back from its cases, knowing nothing of how it was generated.
#include "cases/matrix.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>

#include "cases/fill.hpp"
#include "cases/rules.hpp"

namespace seamcheck {
namespace {

const std::vector<Case>& standard() {
  static const std::vector<Case> cases = select_cases({});
  return cases;
}

std::set<std::string> descriptors_of(const std::vector<Case>& cases) {
  std::set<std::string> lines;
  for (const Case& c : cases) lines.insert(describe(c));
  return lines;
}

using Traits = std::map<std::string, std::string>;

Traits traits_of(const Case& c) {
  const Problem& problem = c.problem;
  const Signature& op = problem.signature();
  Traits traits = {{"format", to_string(problem.layout.format)},
                   {"cp", std::to_string(problem.sharding.cp)},
                   {"sp", problem.sharding.sp > 1 ? "several" : "1"},
                   {"partition", to_string(problem.sharding.partition)},
                   {"dtype", to_string(problem.dtype)},
                   {"data", c.data},
                   {"grad", std::to_string(problem.gradients)},
                   {"memory", std::to_string(static_cast<int>(c.memory))},
                   {"poison", std::to_string(static_cast<int>(c.poison))}};
  for (const auto& [heads, keys] : {std::pair{"hq", "hkv"}, {"hv", "hk"}}) {
    if (op.parameter(heads) == nullptr) continue;
    const int64_t ratio = problem.integer(heads) / problem.integer(keys);
    // Named cases have further ratios, which are not on the axis.
    if (ratio <= 3 || ratio == 12) traits["ratio"] = std::to_string(ratio);
  }
  for (const ParameterSpec& spec : op.parameters) {
    if (spec.kind != ParameterSpec::Kind::flag && spec.kind != ParameterSpec::Kind::word) continue;
    // Alignment shows only under a mask, so it is part of that axis.
    if (spec.name != "align") traits[spec.name] = problem.word(spec.name);
  }
  // All-to-all needs the ranks to divide the heads, so it cannot meet every head ratio.
  if (problem.scheme != Scheme::all_to_all) traits["scheme"] = to_string(problem.scheme);
  return traits;
}

// A change to the matrix changes these on purpose.
TEST(Matrix, TiersHaveTheirSizesAndHoldNoCaseTwice) {
  const std::map<std::string, std::vector<std::size_t>> sizes = {
      {"partition", {34, 608, 4552}},    {"roll", {63, 1182, 9594}},
      {"attention", {101, 2516, 16620}}, {"qsa_compress", {29, 524, 3472}},
      {"qsa_select", {43, 866, 6373}},   {"qsa_attention", {49, 1568, 7541}},
      {"qsa", {26, 431, 2881}},          {"gdn", {67, 1759, 11006}},
      {"conv1d", {53, 1104, 8399}},      {"rope", {30, 660, 3486}},
      {"loss", {26, 469, 2928}}};
  std::map<std::string, std::vector<std::size_t>> found;
  for (const Tier tier : {Tier::smoke, Tier::standard, Tier::full}) {
    for (const Signature& op : signatures()) {
      const std::vector<Case> cases = select_cases({.ops = {op.name}, .tier = tier});
      found[op.name].push_back(cases.size());
      EXPECT_EQ(descriptors_of(cases).size(), cases.size()) << op.name << " " << to_string(tier);
    }
  }
  EXPECT_EQ(found, sizes);
}

TEST(Matrix, EveryDescriptorGivesItsCaseBack) {
  for (const Case& c : standard()) {
    const Case again = parse_case(describe(c));
    ASSERT_EQ(describe(again), describe(c));
    ASSERT_EQ(again.problem.layout, c.problem.layout) << describe(c);
    ASSERT_EQ(again.problem.key_layout, c.problem.key_layout) << describe(c);
  }
}

TEST(Matrix, EveryPairOfAxisValuesOccurs) {
  using Trait = Traits::value_type;
  for (const Signature& op : signatures()) {
    std::set<Trait> seen;
    std::set<std::pair<Trait, Trait>> pairs;
    for (const Case& c : standard()) {
      // Broadcast gradients are a few cases of their own, and no value of an axis.
      if (c.problem.op != op.name || c.expect_refusal || c.memory == Memory::broadcast) continue;
      Traits traits = traits_of(c);
      // Nor are the fills of named cases.
      if (std::ranges::count(cases::rules_of(op.name).named_fills, c.data) > 0)
        traits.erase("data");
      seen.insert(traits.begin(), traits.end());
      for (const Trait& a : traits) {
        for (const Trait& b : traits) pairs.emplace(a, b);
      }
    }
    std::vector<Trait> wanted = {
        {"format", "bshd"}, {"format", "sbhd"},          {"format", "thd"},
        {"sp", "several"},  {"dtype", "bf16"},           {"dtype", "fp16"},
        {"dtype", "fp32"},  {"partition", "contiguous"}, {"partition", "striped"}};
    for (const char* cp : {"1", "2", "3", "4", "8"}) wanted.emplace_back("cp", cp);
    for (const std::string& data : cases::rules_of(op.name).fills)
      wanted.emplace_back("data", data);
    for (const char* ratio : {"1", "2", "3", "12"}) {
      if (op.parameter("hq") != nullptr || op.name == "gdn") wanted.emplace_back("ratio", ratio);
    }
    for (const Trait& a : wanted)
      EXPECT_TRUE(seen.contains(a)) << op.name << " " << a.first << a.second;
    for (const Trait& a : seen) {
      for (const Trait& b : seen) {
        EXPECT_TRUE(a.first == b.first || pairs.contains({a, b}))
            << op.name << " " << a.first << "=" << a.second << " " << b.first << "=" << b.second;
      }
    }
  }
}

TEST(Matrix, EveryOpMeetsTheSeams) {
  // The cases with a tail, the invalid ones, and those with a broadcast gradient.
  const std::map<std::string, std::vector<int>> counts = {
      {"partition", {47, 30, 5}},    {"roll", {88, 29, 5}},       {"attention", {165, 33, 9}},
      {"qsa_compress", {44, 31, 0}}, {"qsa_select", {67, 29, 0}}, {"qsa_attention", {132, 30, 6}},
      {"qsa", {32, 29, 6}},          {"gdn", {121, 30, 7}},       {"conv1d", {77, 29, 5}},
      {"rope", {46, 31, 5}},         {"loss", {28, 29, 5}}};
  for (const Signature& op : signatures()) {
    std::set<int64_t> lengths;
    int64_t most_sequences = 0;
    int tails = 0;
    int invalid = 0;
    int broadcasts = 0;
    for (const Case& c : standard()) {
      if (c.problem.op != op.name) continue;
      const Layout& layout = c.problem.layout;
      invalid += c.expect_refusal ? 1 : 0;
      if (c.expect_refusal) continue;
      lengths.insert(layout.lengths.begin(), layout.lengths.end());
      most_sequences = std::max(most_sequences, layout.sequences());
      tails += layout.tail > 0 ? 1 : 0;
      broadcasts += c.memory == Memory::broadcast ? 1 : 0;
    }
    for (const int64_t seam : {1, 2, 4, 6, 8, 16, 32, 64, 128, 256}) {
      for (const int64_t length : {seam - 1, seam, seam + 1}) {
        EXPECT_TRUE(lengths.contains(length)) << op.name << " " << length;
      }
    }
    EXPECT_EQ(most_sequences, op.name == "gdn" ? 2102 : 4102) << op.name;
    EXPECT_EQ((std::vector{tails, invalid, broadcasts}), counts.at(op.name)) << op.name;
    EXPECT_EQ(broadcasts > 0, op.has_gradients()) << op.name;
  }
}

TEST(Matrix, EveryOpMeetsEachShortLengthEachFillAndTheEndsOfItsRanges) {
  for (const Signature& op : signatures()) {
    std::set<int64_t> longest;  // Of each case.
    std::set<std::string> fills;
    for (const Case& c : standard()) {
      if (c.problem.op != op.name || c.expect_refusal) continue;
      const int64_t length = std::ranges::max(c.problem.layout.lengths);
      longest.insert(length);
      if (length > 128 && c.problem.gradients == op.has_gradients()) fills.insert(c.data);
    }
    for (int64_t n = 1; n <= 17; ++n) EXPECT_TRUE(longest.contains(n)) << op.name << " " << n;
    for (const std::string& data : fill_names(op.name)) {
      EXPECT_TRUE(fills.contains(data)) << op.name << " " << data;
    }
    EXPECT_GT(*longest.rbegin(), 4096) << op.name;
  }
}

TEST(Matrix, EveryTierHasTheInputsOfPublicReports) {
  const std::map<std::string, std::vector<std::string>> patterns = {
      {"roll", {"lens=7,11 padded=8,12 cp=2", "lens=3 padded=4 cp=2"}},
      {"partition", {"lens=18 padded=18 cp=2 expect=refuse"}},
      {"qsa", {"format=sbhd sp=2 topk=3"}},
      {"gdn", {"format=bshd offsets=0,0,1,66,73", "format=thd lens=0,1,65,7"}}};
  for (const Tier tier : {Tier::smoke, Tier::standard, Tier::full}) {
    for (const auto& [op, texts] : patterns) {
      const std::vector<Case> cases = generate_matrix(op, tier);
      for (const std::string& text : texts) {
        const Pattern pattern(text);
        EXPECT_TRUE(std::ranges::any_of(cases, [&](const Case& c) { return pattern.matches(c); }))
            << to_string(tier) << " " << op << " " << text;
      }
    }
  }
}

TEST(Matrix, PartsAddUpToTheWholeCountedFromZeroOrOne) {
  const std::set<std::string> whole = descriptors_of(select_cases({.tier = Tier::smoke}));
  for (const int first : {0, 1}) {
    std::vector<Case> joined;
    for (int shard = first; shard < first + 3; ++shard) {
      const std::vector<Case> part =
          select_cases({.tier = Tier::smoke, .shard = shard, .shards = 3});
      EXPECT_GT(part.size(), whole.size() / 5);
      joined.insert(joined.end(), part.begin(), part.end());
    }
    EXPECT_EQ(joined.size(), whole.size());
    EXPECT_EQ(descriptors_of(joined), whole);
  }
}

}  // namespace
}  // namespace seamcheck
