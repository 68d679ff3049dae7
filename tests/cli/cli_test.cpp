// The program as a user runs it: exit codes, messages and report files.
#include <gmock/gmock.h>
#include <sys/wait.h>

#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "core/files.hpp"
#include "core/text.hpp"

namespace seamcheck {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;

class Cli : public testing::Test {
 protected:
  void SetUp() override { fs::create_directories(folder_); }
  void TearDown() override { fs::remove_all(folder_); }

  // Runs in a scratch folder, and returns the exit code.
  int run(const std::string& arguments, const std::string& output = "out") {
    const std::string command =
        "cd '" + folder_.string() + "' && '" PROGRAM "' " + arguments + " >" + output + " 2>err";
    const int status = std::system(command.c_str());
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  }
  std::string file(const std::string& name) const { return read_file(folder_ / name); }
  nlohmann::json report() const { return nlohmann::json::parse(file("report.json")); }
  static std::string dump(const std::string& name) { return " '" DUMPS "/" + name + "'"; }

  fs::path folder_ = fs::path(testing::TempDir()) / ("cli-" + std::to_string(::getpid()));
};

TEST_F(Cli, RunNamesItsBackendAndWritesReports) {
  ASSERT_EQ(run("run --backend cpu --tier smoke --op roll --json report.json --junit a/report.xml"),
            0);
  EXPECT_THAT(file("out"), HasSubstr("on the cpu backend"));
  EXPECT_EQ(report()["summary"]["pass"], 63);
  EXPECT_EQ(report()["cases"].size(), 63);
  EXPECT_THAT(file("a/report.xml"), HasSubstr("<testsuite name=\"cpu.roll\""));
}

TEST_F(Cli, ListPrintsDescriptorsAndNothingElse) {
  ASSERT_EQ(run("list --tier smoke --op gdn --where cp=2"), 0);
  const std::vector<std::string> lines = split(file("out"), "\n");
  ASSERT_EQ(lines.size(), 18);
  EXPECT_THAT(lines, testing::Each(AllOf(testing::StartsWith("gdn "), HasSubstr(" cp=2"))));
  EXPECT_EQ(run("run --backend cpu --case '" + lines.back() + "'"), 0);
}

TEST_F(Cli, BadUsageExitsWithTwoAndNamesTheCause) {
  const std::map<std::string, std::string> messages = {
      {"", "Usage"},
      {"chek", "Did you mean 'check'?"},
      {"golden verfy", "Did you mean 'verify'?"},
      {"convert a.pt a.h5 causal", "NAME=VALUE"},
      {"run --seed -1", "at least 0"},
      {"run --nonsense", "--nonsense"},
      {"run --op rol", "Did you mean 'roll'?"},
      {"run --tier huge", "unknown tier"},
      {"run --tier smoke --backend ./missing.so", "missing.so"},
      {"run --case 'roll lens=18 padded=18 cp=2'", "next valid length is 20"},
      {"run --case roll --require cp=2", "matches no selected case"},
      {"run --case 'attention lens=900000000'", "--max-memory"},
      {"run --case 'roll lens=0x100000,2048 cp=1024'", "tables would take 18.3 GiB"},
      {"run --case roll --backend fault:roll-unpaded-offsets", "'roll-unpadded-offsets'?"},
      {"list --case roll --shard 1/4", "part 1/4 of the selection holds no case"},
      {"layout --lens 99 --max-memory 0.000001", "--max-memory"},
      {"golden export --case 'roll lens=99' --max-memory 0.000001", "more than the limit"},
      {"list --shard 5/4", "no part 5 of 4"},
      {"list --tier smoke --where cp=77", "no case"},
      {"layout --lens 7 --padded 7 --cp 2", "multiple of 4"}};
  for (const auto& [arguments, message] : messages) {
    EXPECT_EQ(run(arguments), 2) << arguments;
    EXPECT_THAT(file("err"), HasSubstr(message)) << arguments;
  }
}

// Scripts depend on these. Add to the lists, and never take from them.
TEST_F(Cli, ReleasedFlagsRemain) {
  const std::string backend = " --backend --transport --timeout";
  const std::string selection = " --op --tier --case --where --seed";
  const std::string reports = " --json --junit --html";
  const std::map<std::string, std::string> released = {
      {"", "--version"},
      {"run", "--shard --require -j --jobs --fail-fast --no-shrink --max-memory" + backend +
                  selection + reports},
      {"list", "--shard" + selection},
      {"check", "--sample --max-memory" + reports},
      {"shrink", "--case -o --output --force --seconds --max-memory" + backend},
      {"layout", "--lens --padded --tail --format --cp --sp --partition"},
      {"faults", "--list --baseline --json"},
      {"golden regen", "--dir"},
      {"golden verify", "--dir"},
      {"golden diff", "--dir"},
      {"golden export", "-o --output --force" + selection},
      {"perf add", "--history --conformance --commit --date --hardware"},
      {"perf compare", "--threshold --significance --markdown --baseline --hardware"},
      {"perf dashboard", "--history -o --output --threshold --significance --chart-library"},
      {"perf export", "-o --output"}};
  for (const auto& [command, flags] : released) {
    ASSERT_EQ(run(command + " --help"), 0) << command;
    EXPECT_THAT(split(file("out"), " ,\n"), testing::IsSupersetOf(split(flags, " "))) << command;
  }
}

TEST_F(Cli, ReleasedReportFieldsRemain) {
  ASSERT_EQ(run("run --backend fault:attention-heads-tiled --case 'attention hq=4 hkv=2 d=8' "
                "--json report.json"),
            1);
  const std::map<std::string, std::string> released = {
      {"", "seamcheck_report version backend device seconds summary refused cases"},
      {"/summary", "pass fail unsupported error"},
      {"/cases/0",
       "name op format dtype cp status reason seconds worst_ratio ratios absent warnings "
       "sampled_rows kind command findings diagnosis shrunk"},
      {"/cases/0/findings/0",
       "check tensor message sequence position rank row head channel got expected limit"},
      {"/cases/0/diagnosis", "where moved cause cause_id"},
      {"/cases/0/shrunk", "name command findings diagnosis"}};
  const nlohmann::json whole = report();
  for (const auto& [place, fields] : released) {
    for (const std::string& field : split(fields, " ")) {
      EXPECT_TRUE(whole.at(nlohmann::json::json_pointer(place)).contains(field)) << place << field;
    }
  }
}

TEST_F(Cli, ARequiredCaseFailsWhenItIsUnsupported) {
  const std::string command = "run --backend cpu --case 'attention dtype=fp64' --case roll";
  EXPECT_EQ(run(command), 0);
  EXPECT_EQ(run(command + " --require 'roll format=thd'"), 0);
  EXPECT_EQ(run(command + " --require 'format=thd'"), 1);
}

TEST_F(Cli, OnePartOfAJobArrayMayLackTheRequiredCases) {
  const std::string command = "run --backend cpu --case roll --case conv1d --shard ";
  EXPECT_EQ(run(command + "0/2 --require conv1d"), 0);
  EXPECT_EQ(run(command + "1/2 --require conv1d"), 0);
  EXPECT_EQ(run(command + "1/2 --require gdn"), 2);
}

TEST_F(Cli, TheCommandThatRepeatsACaseKeepsItsDeadline) {
  EXPECT_EQ(run("run --backend fault:roll-stays-in-shard --case 'roll cp=2' --timeout 90"), 1);
  EXPECT_THAT(file("out"), HasSubstr("--backend fault:roll-stays-in-shard --timeout 90 --case"));
}

TEST_F(Cli, AShrunkCaseIsIndentedAndNoTableIsEmpty) {
  EXPECT_EQ(run("run --backend fault:roll-unpadded-offsets --case 'roll cp=2'"), 1);
  EXPECT_THAT(file("out"), AllOf(HasSubstr("\n  wrong:"), HasSubstr("'\n    wrong:")));
  EXPECT_EQ(run("check absent.h5 missing.h5"), 2);
  EXPECT_THAT(file("out"), testing::Not(HasSubstr("worst error/limit")));
}

TEST_F(Cli, AFullDiskIsNoSuccess) {
  EXPECT_EQ(run("list --case roll", "/dev/full"), 2);
  EXPECT_THAT(file("err"), HasSubstr("cannot write"));
  EXPECT_EQ(run("check" + dump("fail/roll-shift-two-wraps.h5"), "/dev/full"), 1);
}

TEST_F(Cli, LayoutDrawsTheZigzag) {
  ASSERT_EQ(run("layout --lens 7,3 --cp 2"), 0);
  EXPECT_THAT(file("out"), AllOf(HasSubstr("rank 0 holds rows 0 1 6 7 8 11"),
                                 HasSubstr("rank 1 holds rows 2 3 4 5 9 10")));
}

TEST_F(Cli, DumpsGetTheirVerdicts) {
  int expected = 0;
  for (const auto& [verdict, count] : {std::pair{"pass", 16}, {"fail", 18}, {"refused", 4}}) {
    const std::string folder = expected == 2 ? "refuse" : verdict;
    EXPECT_EQ(run("check --json report.json" + dump(folder)), expected++);
    const nlohmann::json cases = report()["cases"];
    EXPECT_EQ(cases.size(), count);
    for (const auto& entry : cases) EXPECT_EQ(entry["status"], verdict) << entry["name"];
  }
  EXPECT_EQ(run("check" + dump("refuse") + dump("fail/roll-shift-two-wraps.h5")), 1);
  EXPECT_EQ(run("check" + dump("refuse") + dump("pass/conv1d-fp64.h5")), 2);
}

TEST_F(Cli, TheRightCauseIsNamedOrNone) {
  std::map<std::string, std::string> causes = {
      {"attention-dk-scaled-on-one-rank", "constant_factor"},
      {"attention-heads-tiled", "heads_tiled"},
      {"attention-lse-base-two", "lse_base_two"},
      {"attention-one-key-dropped", "key_missed"},
      {"conv1d-window-crosses-sequences", "boundaries_ignored"},
      {"gdn-dbeta-lost-on-one-token", "left_zero"},
      {"gdn-state-crosses-sequences", "boundaries_ignored"},
      {"gdn-state-lost-at-rank-edge", "restarts"},
      {"partition-contiguous-as-zigzag", "other_partition"},
      {"partition-tail-duplicates-rows", "tail_in_last_sequence"},
      {"qsa_attention-dense-fallback", "dense_fallback"},
      {"qsa_attention-pack-wide-block-grid", "pack_wide_grid"},
      {"qsa_select-incomplete-block", "incomplete_block"},
      {"roll-padding-reaches-last-token", "padding_shifted"},
      {"roll-shift-two-wraps", "wraps_round"},
      {"roll-unpadded-offsets", "unpadded_offsets"}};
  ASSERT_EQ(run("check --json report.json" + dump("fail")), 1);
  const nlohmann::json cases = report()["cases"];
  for (const auto& entry : cases) {
    const std::string name = fs::path(entry["name"].get<std::string>()).stem();
    EXPECT_EQ(entry["diagnosis"]["cause_id"], causes[name]) << name;
  }
  EXPECT_EQ(causes.size(), cases.size()) << "a file with a cause is missing";
  EXPECT_THAT(
      file("out"),
      HasSubstr("rank 1, row 3 holds token 3 of sequence 1; expected token 6 of sequence 0"));
}

TEST_F(Cli, ASampleSaysThatItIsOne) {
  EXPECT_EQ(run("check --sample 4" + dump("pass/attention-ring-cp4.h5")), 0);
  EXPECT_THAT(file("out"), HasSubstr("sampled: 18 rows"));
}

TEST_F(Cli, AReportNeverReplacesTheFileToBeJudged) {
  fs::copy_file(DUMPS "/pass/conv1d-fp64.h5", folder_ / "my dump.h5");
  EXPECT_EQ(run("check 'my dump.h5' --json './my dump.h5'"), 2);
  fs::copy_file(folder_ / "my dump.h5", folder_ / "other.h5");
  EXPECT_EQ(run("check --json *.h5"), 2);
  EXPECT_EQ(run("check other.h5 --json r --html ./r"), 2);
  EXPECT_EQ(run("check 'my dump.h5'"), 0);
}

}  // namespace
}  // namespace seamcheck
