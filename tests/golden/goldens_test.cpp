#include "golden/goldens.hpp"

#include <gmock/gmock.h>

#include <set>
#include <thread>
#include <tuple>

#include "cases/fill.hpp"
#include "core/error.hpp"
#include "core/files.hpp"
#include "golden/manifest.hpp"
#include "harness/files/export.hpp"
#include "harness/files/values.hpp"
#include "tests/golden/scratch.hpp"

namespace seamcheck::golden {

using namespace files;

namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Kind = Finding::Kind;

std::vector<std::string> summaries(const std::vector<Finding>& findings) {
  std::vector<std::string> lines;
  lines.reserve(findings.size());
  for (const Finding& finding : findings)
    lines.push_back(name_of(finding.kind) + " " + finding.file);
  return lines;
}

class GoldenFolder : public InScratchFolder {
 protected:
  void SetUp() override {
    InScratchFolder::SetUp();
    regenerate_goldens(folder, cases);
  }

  std::vector<std::string> verify() const { return summaries(verify_goldens(folder, cases)); }

  // As if another reference had written the file and its manifest.
  void scale_stored(const std::string& path, double factor) {
    Archive archive = read_archive(folder / name);
    Tensor& tensor = archive.arrays.at(path);
    tensor.set(3, tensor.get(3) * factor);
    const std::string bytes = serialize(archive);
    write_file_atomically(folder / name, bytes);
    Manifest manifest = read_manifest(folder);
    manifest.at(name).checksum = checksum(bytes);
    write_file_atomically(folder / kManifestName, format_manifest(manifest));
  }

  std::vector<Case> cases = {parse_case("attention lens=5,2 d=8"), parse_case("roll lens=6")};
  std::string name = file_name_of(cases[0]);
};

TEST_F(GoldenFolder, RegenerationGivesTheSameBytesAndLeavesOtherFilesUntouched) {
  const std::string bytes = read_file(folder / name);
  const fs::file_time_type long_ago = fs::last_write_time(folder / name) - std::chrono::hours(9);
  const std::vector<fs::path> others = {folder / file_name_of(cases[1]), folder / kManifestName};
  for (const fs::path& other : others) fs::last_write_time(other, long_ago);
  fs::remove(folder / name);
  EXPECT_THAT(verify(), ElementsAre("missing " + name));
  regenerate_goldens(folder, cases);
  EXPECT_EQ(read_file(folder / name), bytes);
  for (const fs::path& other : others) EXPECT_TRUE(fs::last_write_time(other) == long_ago);
  EXPECT_THAT(verify(), IsEmpty());
}

TEST_F(GoldenFolder, AFlippedBitAnywhereIsDamage) {
  const std::string bytes = read_file(folder / name);
  for (std::size_t at = 0; at < bytes.size(); at += bytes.size() / 16) {
    std::string damaged = bytes;
    damaged[at] ^= 1;
    write_file_atomically(folder / name, damaged);
    EXPECT_THAT(verify(), ElementsAre("damaged " + name));
  }
  EXPECT_THROW(load_goldens(folder), InvalidInput);
  regenerate_goldens(folder, cases);
  EXPECT_EQ(read_file(folder / name), bytes);
}

TEST_F(GoldenFolder, LastBitsAreNotDrift) {
  scale_stored("expected/o", 1 + 0x1p-50);
  const std::string bytes = read_file(folder / name);
  EXPECT_THAT(regenerate_goldens(folder, cases), IsEmpty());
  EXPECT_EQ(read_file(folder / name), bytes);
}

TEST_F(GoldenFolder, ASmallDriftOfValuesOrLimitsIsLocated) {
  scale_stored("expected/o", 1 + 1e-8);
  scale_stored("limits/lse", 1.01);
  const std::vector<Finding> findings = verify_goldens(folder, cases);
  ASSERT_EQ(findings.size(), 1);
  EXPECT_EQ(findings[0].kind, Kind::drifted);
  EXPECT_THAT(findings[0].details, ElementsAre(HasSubstr("/expected/o: 1 of 112 values moved, "
                                                         "most at [0, 0, 3]"),
                                               HasSubstr("/limits/lse: 1 of")));
}

TEST_F(GoldenFolder, OnlyItsOwnStaleFilesAreRemoved) {
  write_file_atomically(folder / "mine.h5", "a user's file");
  cases.erase(cases.begin());
  EXPECT_THAT(verify(), ElementsAre("stale " + name, "stale mine.h5"));
  regenerate_goldens(folder, cases);
  EXPECT_FALSE(fs::exists(folder / name));
  EXPECT_THAT(verify(), ElementsAre("stale mine.h5"));
}

TEST_F(GoldenFolder, AManifestMayNotNameAFileElsewhere) {
  write_file_atomically(folder / kManifestName, "0\t../other.h5\troll\n");
  EXPECT_THAT(verify(), testing::Contains("damaged MANIFEST"));
  regenerate_goldens(folder, cases);
  EXPECT_THAT(verify(), IsEmpty());
}

TEST_F(GoldenFolder, TwoWritersLeaveOneWholeSet) {
  const std::vector<Case> others = {parse_case("roll lens=7"), parse_case("conv1d lens=3")};
  {
    const std::jthread first([&] { regenerate_goldens(folder / "new", cases); });
    const std::jthread second([&] { regenerate_goldens(folder / "new", others); });
  }
  EXPECT_NE(verify_goldens(folder / "new", cases).empty(),
            verify_goldens(folder / "new", others).empty());
}

TEST(GoldenSet, HasEveryOpInEveryFormatAtEachCpSizeWithGradients) {
  std::set<std::tuple<std::string, Format, int>> seen;
  std::set<std::string> with_gradients;
  for (const Case& c : golden_cases()) {
    seen.emplace(c.problem.op, c.problem.layout.format, c.problem.sharding.cp);
    if (c.problem.gradients) with_gradients.insert(c.problem.op);
  }
  EXPECT_EQ(seen.size(), signatures().size() * 3 * 5);
  for (const Signature& op : signatures()) {
    EXPECT_EQ(with_gradients.contains(op.name), op.has_gradients()) << op.name;
  }
}

TEST(GoldenSet, MatchesTheReference) {
  EXPECT_THAT(summaries(verify_goldens(default_golden_folder(), golden_cases())), IsEmpty())
      << "`seamcheck golden diff` shows what moved";
}

TEST(GoldenSet, IsSmallAndLoadsInTheShapesOfTheReference) {
  std::uintmax_t bytes = 0;
  const std::vector<Golden> goldens = load_goldens(default_golden_folder());
  EXPECT_EQ(goldens.size(), 198);
  for (const Golden& golden : goldens) {
    SCOPED_TRACE(describe(golden.c));
    bytes += fs::file_size(golden.file);
    for (const auto& [name, tensor] : make_inputs(golden.c)) {
      EXPECT_TRUE(same_values(golden.inputs.at(name), tensor)) << name;
    }
    for (const auto& [name, today] : reference::evaluate(golden.c.problem, golden.inputs)) {
      const reference::Expected& stored = golden.results.at(name);
      EXPECT_EQ(stored.value.shape(), today.value.shape()) << name;
      EXPECT_EQ(stored.value.dtype(), today.value.dtype()) << name;
      EXPECT_EQ(stored.limit.size(), today.limit.size()) << name;
      EXPECT_EQ(stored.judge_selection == nullptr, today.judge_selection == nullptr) << name;
    }
  }
  EXPECT_LT(bytes, 8'000'000);
}

}  // namespace
}  // namespace seamcheck::golden

// HDF5 1.10 leaks an object header whose checksum fails, as in the test of flipped bits.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): LeakSanitizer's hook.
extern "C" const char* __lsan_default_suppressions() { return "leak:libhdf5"; }
