#include <gmock/gmock.h>

#include "cases/fill.hpp"
#include "tests/refusal.hpp"

namespace seamcheck {
namespace {

using testing::HasSubstr;

TEST(Descriptors, KeysLeftOutTakeDefaults) {
  EXPECT_EQ(describe(parse_case("roll lens=7,11 cp=2")),
            "roll format=thd dtype=int64 lens=7,11 padded=8,12 cp=2 c=1");
}

TEST(Descriptors, SpellingDoesNotMatter) {
  EXPECT_EQ(
      describe(parse_case("  Attention  FORMAT = BSHD lens=[3, 3, 3, 3] causal=True\r\n"
                          "dtype=torch.float16 align=top-left")),
      describe(parse_case("attention format=bshd lens=3x4 causal=1 dtype=fp16 align=top_left")));
}

TEST(Descriptors, MayComeFromAFileOrAPage) {
  EXPECT_EQ(parse_case("\uFEFFroll\u00A0lens=(7.0,\u00A011)\tcp=2.0\r\n"),
            parse_case("roll lens=7,11 cp=2"));
}

TEST(Descriptors, MistakesAreNamed) {
  const std::map<std::string, std::string> messages = {
      {"", "starts with an op"},
      {"atention", "Did you mean 'attention'?"},
      {"attention casual=1", "Did you mean 'causal'?"},
      {"attention dropout=0.1", "'dropout' is not modelled"},
      {"attention hq=3 hkv=2", "does not divide"},
      {"attention dtype=int32", "floating point"},
      {"attention scheme=state_passing", "no scheme"},
      {"roll cp=2 cp=4", "given twice"},
      {"roll cp=0", "cp must be from 1"},
      {"roll lens=7,,11", "empty entry"},
      {"roll lens=1,024", "as 1024 for one sequence, or as 1,24 for two"},
      {"roll cu_seqlens=0,7,18", "lens=7,11"},
      {"roll lens=-1", "has length -1"},
      {"roll lens=1x99999999999", "sequences"},
      {"roll lens=7,11 padded=8", "2 real lengths but 1 padded"},
      {"roll lens=18 padded=18 cp=2", "next valid length is 20"},
      {"roll fill=0.5", "cannot hold"},
      {"roll expect=refuse", "the case is valid"},
      {"roll lens 7", "key=value"},
      {"gdn with=dht", "grad=1"},
      {"qsa_select grad=1", "no gradients"}};
  for (const auto& entry : messages) {
    EXPECT_THAT(refusal_of([&] { parse_case(entry.first); }), HasSubstr(entry.second))
        << entry.first;
  }
}

TEST(Patterns, MatchDefaultsAndAlternatives) {
  const Case c = parse_case("gdn lens=5 cp=2");
  EXPECT_TRUE(Pattern("gdn format=THD sp=1 cp=2|4 dtype=bfloat16").matches(c));
  EXPECT_FALSE(Pattern("format=thd cp=4").matches(c));
  EXPECT_FALSE(Pattern("causal=0").matches(c));
  EXPECT_THAT(refusal_of([] { return Pattern("fromat=thd"); }), HasSubstr("'format'"));
  EXPECT_THAT(refusal_of([] { return Pattern("memory=strded"); }), HasSubstr("'strided'"));
}

TEST(Fills, DependOnPositionButNotOnLayoutOrLength) {
  const Tensor longer = make_inputs(parse_case("attention lens=9,5 hq=1 d=8")).at("k");
  const Tensor shorter =
      make_inputs(parse_case("attention format=sbhd lens=3,5 cp=2 hq=1 d=8")).at("k");
  for (int64_t i = 0; i < shorter.size(); ++i) {
    ASSERT_EQ(shorter.get(i), longer.get(i < 3 * 8 ? i : i + 6 * 8)) << i;
  }
  EXPECT_NE(make_inputs(parse_case("attention lens=9,5 hq=1 d=8 seed=1")).at("k").values(),
            longer.values());
}

TEST(Fills, AreValidInputs) {
  for (const Signature& op : signatures()) {
    for (const std::string& data : fill_names(op.name)) {
      const Case c = parse_case(op.name + " lens=37,0,5 dtype=fp16 data=" + data);
      EXPECT_NO_THROW(validate_values(c.problem, make_inputs(c))) << describe(c);
    }
  }
}

}  // namespace
}  // namespace seamcheck
