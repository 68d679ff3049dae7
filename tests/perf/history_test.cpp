#include "harness/perf/history.hpp"

#include <thread>

#include "core/files.hpp"
#include "harness/perf/gate.hpp"
#include "harness/perf/google_benchmark.hpp"
#include "harness/perf/run_file.hpp"
#include "support.hpp"

namespace seamcheck::perf {
namespace {

const std::string monday = "2026-03-02T10:00:00Z";
const std::string tuesday = "2026-03-03T10:00:00Z";

class History : public testing::Test {
 protected:
  StoredRun add(const std::string& commit, const std::string& date, const Benchmark& benchmark) {
    BenchmarkRun run = run_of({benchmark}, date);
    run.commit = commit;
    return add_run(scratch.path, run);
  }

  std::string baseline_of(const Benchmark& benchmark, const std::string& commit = "") {
    return compare_with_history(scratch.path, run_of({benchmark}), {}, commit).old_label;
  }

  ScratchFolder scratch;
};

TEST_F(History, GivesBackWhatWasStored) {
  BenchmarkRun run = read_google_benchmark(data_folder / "google_benchmark_1.7.json");
  run.benchmarks.push_back({.name = "\"\n", .aggregates = Aggregates{1, 2, 0.5, 4}});
  const BenchmarkRun stored = read_run_file(add_run(scratch.path, run).path);
  EXPECT_TRUE(is_same_measurement(stored, run));
  EXPECT_EQ(stored.date, run.date);
}

TEST_F(History, StoresARunOnceAndKeepsItsReport) {
  BenchmarkRun run = run_of({steady("a", 1)});
  EXPECT_FALSE(add_run(scratch.path, run).was_present);
  run.conformance = read_conformance(data_folder / "report.json");
  EXPECT_TRUE(add_run(scratch.path, run).was_present);
  run.conformance.reset();
  const StoredRun again = add_run(scratch.path, run);
  EXPECT_EQ(run_files(scratch.path).size(), 1);
  const Conformance kept = read_run_file(again.path).conformance.value_or(Conformance{});
  EXPECT_EQ(kept.counts.at("pass"), 3);
  EXPECT_EQ(kept.worst_ratio.at("attention"), 0.5);
}

TEST_F(History, ComparesWithTheOtherRunsOfTheSameSuite) {
  add("second", tuesday, steady("a", 2));
  add("third", tuesday, steady("a", 3));
  add("other suite", tuesday, steady("b", 1));
  add("first", monday, steady("a", 1));
  EXPECT_EQ(baseline_of(steady("a", 9)), "3 runs, up to third " + tuesday);
  EXPECT_EQ(baseline_of(steady("a", 3)), "2 runs, up to second " + tuesday);
  EXPECT_EQ(baseline_of(steady("a", 9), "fir"), "first " + monday);
  EXPECT_THAT([&] { baseline_of(steady("a", 9), "abc"); }, is_refused_with("of commit abc"));
}

TEST_F(History, KeepsHardwareApartAndInsideTheFolder) {
  BenchmarkRun run = run_of({steady("a", 1)});
  run.hardware = "../../card";
  EXPECT_EQ(add_run(scratch.path, run).path.parent_path().parent_path(), scratch.path);
  EXPECT_THAT([&] { baseline_of(steady("a", 2)); }, is_refused_with("no run on this hardware"));
}

TEST_F(History, LosesNothingToWritersAtOnce) {
  {
    std::vector<std::jthread> writers(4);
    for (int writer = 0; writer < 4; ++writer) {
      writers[writer] = std::jthread([this, writer] {
        for (int i = 1; i <= 5; ++i) {
          add("own", monday, steady("a", 10 * writer + i));
          add("shared", monday, steady("a", i));
        }
      });
    }
  }
  const auto files = run_files(scratch.path);
  EXPECT_EQ(files.size(), 4 * 5 + 5);
  for (const auto& file : files) EXPECT_EQ(read_run_file(file).benchmarks.size(), 1);
}

TEST_F(History, IgnoresStrayFilesButNotDamage) {
  const std::filesystem::path file = add("first", monday, steady("a", 1)).path;
  write_file_atomically(file.parent_path() / ".seamcheck-1.tmp", "{");
  write_file_atomically(file.parent_path() / "notes.json", "{");
  EXPECT_EQ(baseline_of(steady("a", 2)), "first " + monday);
  std::filesystem::resize_file(file, 100);
  EXPECT_THAT([&] { baseline_of(steady("a", 2)); }, is_refused_with(file.filename().string()));
  add("first", monday, steady("a", 1));
  EXPECT_EQ(baseline_of(steady("a", 2)), "first " + monday);
}

TEST(RunFile, IgnoresNewKeysAndRefusesNewFormats) {
  const std::string rest = R"(, "hardware": "h", "later": 1, "results": [{"name": "a", )";
  EXPECT_EQ(parse_run(R"({"seamcheck_history": 1)" + rest + R"("later": 1}]})").hardware, "h");
  EXPECT_THAT([&] { parse_run(R"({"seamcheck_history": 2)" + rest + R"("later": 1}]})"); },
              is_refused_with("format is 2"));
  EXPECT_THAT([&] { parse_run(R"({"seamcheck_history": 1)" + rest + R"("times_ns": [0]}]})"); },
              is_refused_with("'times_ns' holds 0"));
  EXPECT_THAT([] { read_conformance(data_folder / "google_benchmark_1.7.json"); },
              is_refused_with("not a report"));
}

TEST(RunFile, KeepsInfiniteErrorsAndNoRatioForUnsupportedCases) {
  const ScratchFolder scratch;
  write_file_atomically(scratch.path / "report.json", R"({"seamcheck_report": 1,
      "summary": {"pass": 0, "fail": 1, "unsupported": 1, "error": 0},
      "cases": [{"op": "roll", "status": "fail", "worst_ratio": "inf"},
                {"op": "gdn", "status": "unsupported", "worst_ratio": 0.0}]})");
  EXPECT_THAT(read_conformance(scratch.path / "report.json").worst_ratio,
              testing::ElementsAre(testing::Pair("roll", 1e30)));
}

// data/history-format-1 stands for users' histories. Never regenerate it.
TEST(FrozenHistory, StillOpensAndIsFoundByItsHardware) {
  const std::filesystem::path frozen = data_folder / "history-format-1";
  ASSERT_EQ(run_files(frozen).size(), 2);
  const BenchmarkRun first = read_google_benchmark(data_folder / "google_benchmark_1.7.json");
  EXPECT_TRUE(is_same_measurement(read_run_file(run_files(frozen)[0]), first));

  EXPECT_THAT(compare_with_history(frozen, first).old_label, testing::StartsWith("second"));
  const BenchmarkRun second = read_run_file(run_files(frozen, first.hardware).at(1));
  EXPECT_EQ(second.commit, "second");
  EXPECT_EQ(second.benchmarks.at(0).aggregates.value_or(Aggregates{}).repetitions, 3);
  EXPECT_EQ(second.conformance.value_or(Conformance{}).worst_ratio.at("attention"), 0.5);
}

TEST(FrozenHistory, KnowsARunThatItHolds) {
  const ScratchFolder copy;
  std::filesystem::copy(data_folder / "history-format-1", copy.path,
                        std::filesystem::copy_options::recursive);
  const std::filesystem::path first = run_files(copy.path).at(0);
  BenchmarkRun run = read_google_benchmark(data_folder / "google_benchmark_1.7.json");
  run.commit = read_run_file(first).commit;
  EXPECT_EQ(add_run(copy.path, run).path, first);
}

}  // namespace
}  // namespace seamcheck::perf
