#include <gmock/gmock.h>

#include <cmath>
#include <filesystem>

#include "core/files.hpp"
#include "core/text.hpp"
#include "reference/placement.hpp"
#include "tests/refusal.hpp"

namespace seamcheck {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

TEST(DTypes, EverySixteenBitPatternSurvivesARoundTrip) {
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    for (uint32_t pattern = 0; pattern <= 0xFFFF; ++pattern) {
      const auto bits = static_cast<uint16_t>(pattern);
      uint16_t again = 0;
      store(dtype, &again, load(dtype, &bits));
      ASSERT_TRUE(again == bits ||
                  (std::isnan(load(dtype, &bits)) && std::isnan(load(dtype, &again))))
          << pattern;
    }
  }
}

TEST(DTypes, RoundToNearestEven) {
  EXPECT_EQ(round_to(DType::bf16, 257), 256);
  EXPECT_EQ(round_to(DType::bf16, 259), 260);
  EXPECT_EQ(round_to(DType::bf16, 257 + 1e-9), 258);
  EXPECT_EQ(round_to(DType::fp16, 65519), 65504);
  EXPECT_EQ(round_to(DType::fp16, -65520), -HUGE_VAL);
  EXPECT_EQ(round_to(DType::fp16, 0x1p-25), 0);
  EXPECT_EQ(round_to(DType::fp16, 0x3p-25), 0x1p-23);
  EXPECT_EQ(round_to(DType::uint8, 300), 255);
}

TEST(DTypes, AreKnownByTheirUsualNames) {
  EXPECT_EQ(parse_dtype(" torch.BFloat16 "), DType::bf16);
  EXPECT_EQ(parse_dtype("half"), DType::fp16);
  EXPECT_THAT(refusal_of([] { parse_dtype("bf61"); }), HasSubstr("Did you mean 'bf16'?"));
}

TEST(Text, NumbersAreReadWholeOrRefused) {
  EXPECT_EQ(parse_integer("n", "+2.0"), 2);
  EXPECT_EQ(parse_integer("n", "9007199254740993"), 9007199254740993);
  for (const char* bad : {"", "2x", "1.5", "99999999999999999999", "+-1"}) {
    EXPECT_THAT(refusal_of([&] { parse_integer("cp", bad); }), HasSubstr("cp must be")) << bad;
  }
}

TEST(Padding, RoundsEachSequenceAndThenExtendsTheLast) {
  EXPECT_THAT(padded_layout(Format::thd, {7, 11}, {.cp = 2}).padded, ElementsAre(8, 12));
  EXPECT_THAT(padded_layout(Format::thd, {7, 0, 11}, {.cp = 2, .sp = 4}).padded,
              ElementsAre(8, 0, 16));
  EXPECT_THAT(padded_layout(Format::thd, {7, 12}, {3, 1, Partition::contiguous}).padded,
              ElementsAre(7, 14));
  EXPECT_THAT(padded_layout(Format::sbhd, {7, 13}, {.cp = 3}).padded, ElementsAre(18, 18));
}

TEST(Padding, ARefusalNamesSequenceLengthMultipleAndCure) {
  const Layout layout{Format::thd, {8, 18}, {8, 18}};
  EXPECT_THAT(refusal_of([&] { validate(layout, {.cp = 2}); }),
              AllOf(HasSubstr("sequence 1"), HasSubstr("length 18"), HasSubstr("multiple of 4"),
                    HasSubstr("next valid length is 20")));
  EXPECT_NO_THROW(validate(layout, {2, 1, Partition::striped}));
}

TEST(Placement, FollowsTheWorkedExamples) {
  const Layout pack{Format::thd, {7, 3}, {8, 4}};
  const reference::Placement zigzag(pack, {.cp = 2});
  EXPECT_THAT(zigzag.shard_rows(0), ElementsAre(0, 1, 6, 7, 8, 11));
  EXPECT_THAT(zigzag.shard_rows(1), ElementsAre(2, 3, 4, 5, 9, 10));
  EXPECT_THAT(reference::Placement(pack, {.cp = 2, .sp = 2}).shard_rows(1), ElementsAre(7, 8, 11));
  EXPECT_THAT(reference::Placement(pack, {4, 1, Partition::striped}).shard_rows(1),
              ElementsAre(1, 5, 9));
  EXPECT_THAT(reference::Placement(pack, {2, 1, Partition::contiguous}).shard_rows(1),
              ElementsAre(6, 7, 8, 9, 10, 11));
  EXPECT_THAT(reference::Placement({Format::sbhd, {4, 2}, {4, 4}}, {.cp = 2}).shard_rows(0),
              ElementsAre(0, 1, 6, 7));
  EXPECT_THAT(reference::Placement({Format::thd, {4}, {4}, 4}, {.cp = 2}).shard_rows(0),
              ElementsAre(0, 3, 4, 7));
}

TEST(Problems, HaveTheTensorsThatTheirSettingsAskFor) {
  Problem problem{.op = "gdn", .layout = {Format::sbhd, {3, 8}, {8, 8}}, .sharding = {.cp = 2}};
  EXPECT_EQ(problem.outputs().size(), 2U);
  problem.gradients = true;
  EXPECT_EQ(problem.outputs().back()->name, "dbeta");
  problem.extras = {"h0"};
  EXPECT_EQ(problem.outputs().back()->name, "dh0");
  EXPECT_THAT(problem.shard_shape(*problem.signature().input("v")), ElementsAre(4, 2, 2, 64));
  EXPECT_THAT(problem.shard_shape(*problem.signature().input("h0")), ElementsAre(2, 2, 64, 64));
}

TEST(Problems, TooMuchMemoryIsRefusedBeforeAnyIsTaken) {
  Problem problem{.op = "attention", .layout = {Format::thd, {1 << 29}, {1 << 29}}};
  EXPECT_THAT(refusal_of([&] { check_memory(problem); }), HasSubstr("--max-memory"));
}

TEST(Files, AFailedWriteLeavesNothingBehind) {
  namespace fs = std::filesystem;
  const fs::path folder = fs::path(testing::TempDir()) / ("core-" + std::to_string(::getpid()));
  write_file_atomically(folder / "a" / "report", "old");
  write_file_atomically(folder / "a" / "report", "new");
  EXPECT_THAT(refusal_of([&] { write_file_atomically(folder / "a" / "report" / "x", "lost"); }),
              HasSubstr("cannot write"));
  EXPECT_EQ(read_file(folder / "a" / "report"), "new");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder / "a"), {}), 1);
  fs::remove_all(folder);
}

}  // namespace
}  // namespace seamcheck
