#include "harness/files/case_file.hpp"

#include <gmock/gmock.h>

#include <array>
#include <thread>

#include "cases/fill.hpp"
#include "core/error.hpp"
#include "core/files.hpp"
#include "golden/goldens.hpp"
#include "harness/files/export.hpp"
#include "harness/files/lzf.hpp"
#include "harness/files/values.hpp"
#include "reference/placement.hpp"
#include "tests/golden/scratch.hpp"

namespace seamcheck::golden {

using namespace files;

namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

class CaseFiles : public InScratchFolder {
 protected:
  CaseFile reread(const Archive& archive) {
    write_file_atomically(folder / "case.h5", serialize(archive));
    return read_dump({.files = {folder / "case.h5"}});
  }
};

// Adds the expected values as a port would add its own: rank by rank.
Archive answered(const Case& c) {
  Archive archive = export_case(c);
  for (const TensorSpec* spec : c.problem.outputs()) {
    const Tensor whole = archive.arrays.at("expected/" + spec->name);
    for (int rank = 0; rank < c.problem.sharding.ranks(); ++rank) {
      archive.arrays["rank" + std::to_string(rank) + "/outputs/" + spec->name] =
          spec->is_sharded() ? reference::Placement(c.problem, *spec).shard(whole, rank) : whole;
    }
  }
  return archive;
}

void expect_same_problem(const Problem& read, const Problem& written) {
  Problem filled = written;
  filled.parameters = read.parameters;
  EXPECT_EQ(read, filled);
  for (const ParameterSpec& spec : written.signature().parameters) {
    EXPECT_EQ(read.value(spec.name), written.value(spec.name)) << spec.name;
  }
}

TEST_F(CaseFiles, AnAnsweredExportReadsBackAsItsCase) {
  for (const Case& c : golden_cases()) {
    SCOPED_TRACE(describe(c));
    const Archive archive = answered(c);
    const CaseFile file = reread(archive);
    const Observation& read = file.observation;
    EXPECT_EQ(file.descriptor, describe(c));
    expect_same_problem(read.problem, c.problem);
    const TensorMap packed = reference::pack(read.problem, read.inputs);
    for (const auto& [name, tensor] : make_inputs(c)) {
      EXPECT_EQ(packed.at(name).dtype(), tensor.dtype()) << name;
      EXPECT_TRUE(same_values(packed.at(name), tensor)) << name;
    }
    for (const TensorSpec* spec : c.problem.outputs()) {
      const std::vector<Tensor>& copies = read.outputs.at(spec->name);
      ASSERT_EQ(copies.size(), spec->is_sharded() ? 1 : c.problem.sharding.ranks());
      EXPECT_EQ(copies.back().shape(), c.problem.whole_shape(*spec));
      EXPECT_TRUE(same_values(copies.back(), archive.arrays.at("expected/" + spec->name)));
    }
  }
}

TEST_F(CaseFiles, AnExportAloneHasNothingToJudge) {
  EXPECT_THAT([&] { reread(export_case(parse_case("roll lens=3"))); },
              ThrowsMessage<InvalidInput>(HasSubstr("no output")));
}

TEST_F(CaseFiles, ObservedOutputsAndPromisesAreKept) {
  const Case c = parse_case("conv1d format=thd lens=4 cp=2 grad=1");
  Observation observed = reread(answered(c)).observation;
  observed.promises = {.zero_padding = true, .accumulate = DType::bf16};
  observed.outputs.at("dweight")[1].set(0, 42);
  write_case(folder / "observed.h5", c, &observed);
  const Observation read = read_dump({.files = {folder / "observed.h5"}}).observation;
  EXPECT_TRUE(read.promises.zero_padding);
  EXPECT_EQ(read.promises.accumulate, DType::bf16);
  EXPECT_NE(read.outputs.at("dweight").at(0).get(0), 42);
  EXPECT_EQ(read.outputs.at("dweight").at(1).get(0), 42);
}

TEST_F(CaseFiles, GradientsAreWantedOnlyIfOneIsGiven) {
  Archive archive = export_case(parse_case("attention lens=5 grad=1"));
  archive.arrays["outputs/o"] = archive.arrays.at("expected/o");
  const Observation read = reread(archive).observation;
  EXPECT_FALSE(read.problem.gradients);
  EXPECT_FALSE(read.inputs.contains("do"));
}

TEST_F(CaseFiles, TheShapeOfTheGateSaysWhetherItIsPerChannel) {
  for (const std::string per : {"head", "channel"}) {
    Archive archive = answered(parse_case("gdn lens=8 hv=8 k=8 g_per=" + per));
    archive.attributes.erase("g_per");
    EXPECT_EQ(reread(archive).observation.problem.word("g_per"), per);
  }
  Archive archive = answered(parse_case("gdn lens=8 hv=8 k=8"));
  for (const Shape& spare : {Shape{1, 8, 8}, Shape{8, 1, 8}}) {
    archive.arrays["inputs/g"] = archive.arrays["inputs/g"].reshaped(spare);
    EXPECT_EQ(reread(archive).observation.problem.word("g_per"), "head");
  }
}

TEST_F(CaseFiles, OptionsOfLaterReleasesLeaveAnOlderFileAlone) {
  Archive archive = answered(parse_case("attention lens=5"));
  EXPECT_FALSE(archive.attributes.contains("softcap"));
  for (const char* name : {"softcap", "sinks", "key_range"}) {
    archive.attributes[name] = text_attribute("None");
  }
  archive.attributes["factor"] = text_attribute("8");
  EXPECT_TRUE(reread(archive).observation.problem.extras.empty());
  archive = answered(parse_case("gdn lens=5"));
  archive.attributes["use_g"] = text_attribute("yes");
  EXPECT_EQ(reread(archive).notes.size(), 1);
}

TEST_F(CaseFiles, ASoftcapIsReadUnderItsOtherNamesAndASinksGradientNeedsTheSinks) {
  Archive archive = answered(parse_case("attention lens=5 with=sinks grad=1"));
  archive.attributes["attn_logit_softcapping"] = real_attribute(50);
  EXPECT_EQ(reread(archive).observation.problem.real("softcap"), 50);
  archive.arrays.erase("inputs/sinks");
  EXPECT_THAT([&] { reread(archive); }, ThrowsMessage<InvalidInput>(HasSubstr("/inputs/sinks")));
}

TEST_F(CaseFiles, ALossMayBeAScalarAndEachRanksShare) {
  Archive archive = answered(parse_case("loss lens=8 cp=2 dtype=fp32 grad=1"));
  const double dx = archive.arrays.at("expected/dx").get(0);
  archive.attributes["loss"] = text_attribute("share");
  archive.attributes["gradients"] = text_attribute("averaged");
  archive.arrays["rank0/outputs/loss"] = Tensor(DType::fp32, {}, {1.5});
  archive.arrays["rank1/outputs/loss"] = Tensor(DType::fp32, {}, {2});
  const Observation read = reread(archive).observation;
  EXPECT_THAT(read.outputs.at("loss").at(0).values(), ElementsAre(3.5));
  EXPECT_EQ(read.outputs.at("dx")[0].get(0), dx / 2);
  archive.arrays.erase("rank1/outputs/loss");
  EXPECT_THAT([&] { reread(archive); }, ThrowsMessage<InvalidInput>(HasSubstr("each of the 2")));
}

TEST_F(CaseFiles, FilesMergeByDumpIdAndAnUnreadableOneStandsAlone) {
  Archive archive = answered(parse_case("roll lens=4 cp=2"));
  const auto write = [&](const char* name, const char* id, const char* left_out) {
    Archive part = archive;
    part.attributes["dump_id"] = text_attribute(id);
    part.arrays.erase(left_out);
    write_file_atomically(folder / name, serialize(part));
  };
  write("a0.h5", "a", "rank1/outputs/y");
  write("b0.h5", "b", "rank1/outputs/y");
  write("host/a1.h5", "a", "rank0/outputs/y");
  write_file_atomically(folder / "c.h5", "not HDF5");
  std::vector<std::string> passed_over;
  const std::vector<Dump> dumps = find_dumps({folder, folder / "a0.h5"}, passed_over);
  ASSERT_EQ(dumps.size(), 3);
  EXPECT_THAT(dumps[0].files, ElementsAre(folder / "a0.h5", folder / "host/a1.h5"));
  EXPECT_TRUE(same_values(read_dump(dumps[0]).observation.outputs.at("y")[0],
                          archive.arrays.at("expected/y")));
  EXPECT_THAT([&] { read_dump(dumps[1]); }, ThrowsMessage<InvalidInput>(HasSubstr("rank 1 of 2")));
  EXPECT_THAT([&] { read_dump(dumps[2]); }, ThrowsMessage<InvalidInput>(HasSubstr("not HDF5")));
}

TEST(CaseFileBytes, AreTheSameFromAnyThread) {
  const Archive archive = export_case(parse_case("attention lens=9,3 grad=1"));
  std::array<std::string, 4> bytes;
  {
    std::vector<std::jthread> threads;
    threads.reserve(bytes.size());
    for (std::string& one : bytes) threads.emplace_back([&] { one = serialize(archive); });
  }
  EXPECT_THAT(bytes, testing::Each(serialize(archive)));
}

TEST(Lzf, ExpandsOverlappingCopiesAndRefusesOverruns) {
  const auto expands = [](const std::vector<uint8_t>& packed, std::vector<uint8_t>& plain) {
    return expand_lzf(packed, plain);
  };
  std::vector<uint8_t> plain(6);
  ASSERT_TRUE(expands({1, 7, 8, 2 << 5, 1}, plain));
  EXPECT_THAT(plain, ElementsAre(7, 8, 7, 8, 7, 8));
  EXPECT_FALSE(expands({1, 7, 8, 2 << 5, 2}, plain));  // From before the start.
  EXPECT_FALSE(expands({1, 7, 8, 3 << 5, 1}, plain));  // Past the end.
  EXPECT_FALSE(expands({1, 7, 8, 7 << 5, 0}, plain));  // Cut short.
  EXPECT_FALSE(expands({5, 7, 8}, plain));
}

}  // namespace
}  // namespace seamcheck::golden
