#include "harness/perf/google_benchmark.hpp"

#include "core/files.hpp"
#include "support.hpp"

namespace seamcheck::perf {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

const std::filesystem::path real_file = data_folder / "google_benchmark_1.7.json";

std::vector<Benchmark> parse_rows(const std::string& rows) {
  return parse_google_benchmark(R"({"benchmarks": [)" + rows + "]}").benchmarks;
}

BenchmarkRun parse_context(const std::string& members) {
  return parse_google_benchmark(R"({"context": {)" + members +
                                R"(}, "benchmarks": [{"name": "a", "real_time": 1}]})");
}

// It has repetitions, aggregates, complexity rows, NaN and infinite counters, and errors.
TEST(GoogleBenchmark, ReadsWhatTheLibraryWrites) {
  const BenchmarkRun run = read_google_benchmark(real_file);
  ASSERT_EQ(run.benchmarks.size(), 3);
  const Benchmark& sum = run.benchmarks[0];
  EXPECT_EQ(sum.name, "BM_sum/1000");
  ASSERT_EQ(sum.times.size(), 3);
  EXPECT_EQ(sum.times[2], 622.801);
  EXPECT_EQ(sum.counters.at("zero"), 0);
  EXPECT_EQ(sum.counters.at("cpu_time"), 624.07);
  EXPECT_FALSE(sum.counters.contains("nan") || sum.counters.contains("inf"));
  EXPECT_FALSE(run.benchmarks[2].timed());
  EXPECT_EQ(run.benchmarks[2].error, "no device");
  EXPECT_EQ(run.hardware, "2 CPUs, caches 32/32/512/32768 KiB");
  EXPECT_EQ(run.date, "2026-12-25T08:31:47Z");
}

TEST(GoogleBenchmark, ReadsTheSameFromFilesSavedOnWindows) {
  const std::string clean = read_file(real_file);
  std::string crlf;
  for (const char c : clean) crlf += c == '\n' ? "\r\n" : std::string(1, c);
  for (const std::string& text : {"\xEF\xBB\xBF" + clean, crlf}) {
    EXPECT_TRUE(is_same_measurement(parse_google_benchmark(text), parse_google_benchmark(clean)));
  }
}

TEST(GoogleBenchmark, NamesTheEncodingOfAFileThatIsNotUtf8) {
  std::string little = "\xFF\xFE";
  std::string big = "\xFE\xFF";
  for (const char c : read_file(real_file)) {
    little += {c, '\0'};
    big += {'\0', c};
  }
  for (const std::string& text : {little, big, little.substr(2), big.substr(2)}) {
    EXPECT_THAT([&] { parse_google_benchmark(text); }, is_refused_with("save it as UTF-8"));
  }
  EXPECT_THAT([] { parse_rows("{\"name\": \"caf\xE9\"}"); }, is_refused_with("ill-formed UTF-8"));
}

TEST(GoogleBenchmark, KeepsNamesAsTheyAre) {
  const auto rows = parse_rows(
      "{\"name\": \"NaN \\\" [[ -inf\", \"real_time\": 1},"
      "{\"name\": \"\u6ce8\u610f\", \"real_time\": 1}");
  EXPECT_EQ(rows.at(0).name, "NaN \" [[ -inf");
  EXPECT_EQ(rows.at(1).name, "\u6ce8\u610f");
}

TEST(GoogleBenchmark, ConvertsUnitsAndGathersInterleavedRows) {
  const auto rows = parse_rows(R"(
      {"name": "a", "real_time": 2, "time_unit": "s"}, {"name": "b", "real_time": 7},
      {"name": "a", "real_time": 2e3, "time_unit": "ms", "x": -nan},
      {"name": "a", "real_time": "2e6", "time_unit": " US"})");
  EXPECT_THAT(rows.at(0).times, ElementsAre(2e9, 2e9, 2e9));
  EXPECT_THAT(rows.at(1).times, ElementsAre(7));
}

TEST(GoogleBenchmark, ReadsACounterThatIsWrittenAsText) {
  const auto rows =
      parse_rows(R"({"name": "1", "label": "2", "real_time": "3", "error_over_limit": "1.5"})");
  EXPECT_THAT(rows.at(0).counters, ElementsAre(testing::Pair("error_over_limit", 1.5)));
}

TEST(GoogleBenchmark, KeepsTheWorstErrorOfAnyRepetition) {
  const auto error_with = [](const std::string& error) {
    const std::string row = R"({"name": "a", "real_time": 1, "error_over_limit": )";
    return parse_rows(row + "0.1}," + row + error + "}," + row + "0.1}")
        .at(0)
        .counters.at(error_counter);
  };
  EXPECT_EQ(error_with("400"), 400);
  for (const char* odd : {"NaN", "Infinity", "\"inf\""}) EXPECT_EQ(error_with(odd), infinite_ratio);
}

TEST(GoogleBenchmark, ReadsAggregatesOnly) {
  const std::string common = R"({"run_name": "a", "run_type": "aggregate", "repetitions": 9, )";
  const auto rows = parse_rows(
      common + R"("name": "a_mean", "aggregate_name": "mean", "real_time": 11, "tflops": 4},)" +
      common + R"("name": "a_median", "aggregate_name": "median", "real_time": 10, "tflops": 5},)" +
      common + R"("name": "a_stddev", "aggregate_name": "stddev", "real_time": 2, "tflops": 1},)" +
      common + R"("name": "a_max", "aggregate_name": "max", "real_time": 99})");
  ASSERT_EQ(rows.size(), 1);
  EXPECT_EQ(rows[0].aggregates, (Aggregates{10, 11, 2, 9}));
  EXPECT_EQ(rows[0].counters.at("tflops"), 5);
}

TEST(GoogleBenchmark, TellsOldAggregatesFromNamesThatLookLikeThem) {
  const auto rows = parse_rows(R"(
      {"name": "a", "real_time": 1}, {"name": "a_mean", "real_time": 1},
      {"name": "running_mean", "run_type": "iteration", "real_time": 3})");
  ASSERT_EQ(rows.size(), 2);
  EXPECT_THAT(rows[0].times, ElementsAre(1));
  EXPECT_EQ(rows[1].name, "running_mean");
}

TEST(GoogleBenchmark, TakesNoTimeFromErroredSkippedOrEmptyRows) {
  const auto rows = parse_rows(R"(
      {"name": "a", "error_occurred": true, "error_message": "lost", "real_time": 5},
      {"name": "a", "real_time": 3}, {"name": "b", "skipped": true, "real_time": 0},
      {"name": "c", "real_time": 0}, {"name": "c", "real_time": NaN})");
  ASSERT_EQ(rows.size(), 2);
  EXPECT_THAT(rows[0].times, ElementsAre(3));
  EXPECT_EQ(rows[0].error, "lost");
  EXPECT_FALSE(rows[1].timed());
}

TEST(GoogleBenchmark, NamesWhatIsWrong) {
  const std::vector<std::pair<std::string, std::string>> refusals = {
      {" \n", "empty"},
      {"BM_sum/1000   622 ns", "--benchmark_out_format=json"},
      {R"({"benchmarks": [{"name": "a)", "cut short"},
      {R"({"benchmarks": [{"name": "a"},)", "cut short"},
      {"{\n\"a\": NaN,\n\"b\" 1}", "line 3"},
      {R"({"a": 1e999})", "overflow"},
      {R"({"cases": []})", "no 'benchmarks'"},
      {R"({"benchmarks": []})", "no benchmark"},
      {R"({"benchmarks": [3]})", "name is missing"},
      {R"({"benchmarks": [{"name": "a"}]})", "row 1 ('a'): real_time is missing"},
      {R"({"benchmarks": [{"name": "a", "real_time": -1}]})", "-1 is not a time"},
      {R"({"benchmarks": [{"name": "a", "real_time": "1,5"}]})", "is not a time"},
      {R"({"benchmarks": [{"name": "a", "real_time": 1, "time_unit": "min"}]})", "'min'"},
      {R"({"a": )" + std::string(100000, '['), "64 levels"}};
  for (const auto& refusal : refusals) {
    EXPECT_THAT([&] { parse_google_benchmark(refusal.first); }, is_refused_with(refusal.second));
  }
}

TEST(GoogleBenchmark, RefusesAFileThatIsMissingOrTooLarge) {
  const ScratchFolder scratch;
  const auto read = [&] { read_google_benchmark(scratch.path / "big.json"); };
  EXPECT_THAT(read, is_refused_with("big.json: No such file"));
  write_file_atomically(scratch.path / "big.json", "{");
  std::filesystem::resize_file(scratch.path / "big.json", 300 << 20);
  EXPECT_THAT(read, is_refused_with("256 MiB"));
}

TEST(GoogleBenchmark, KeysHardwareByWhatIsStable) {
  const std::string rest = R"("cpu_model": "Xeon", "num_cpus": 16, "card": "H100")";
  EXPECT_EQ(parse_context(R"("host_name": "a", "mhz_per_cpu": 1, "driver": "5", )" + rest).hardware,
            "H100, Xeon, 16 CPUs");
  EXPECT_EQ(parse_context(R"("gpu_name": "A100")").hardware, "A100");
  EXPECT_EQ(parse_context("").hardware, "unknown hardware");
}

TEST(GoogleBenchmark, ExportsOneStrictRowForEachTimedBenchmark) {
  const std::string text = export_medians(real_file);
  EXPECT_THAT(text, Not(HasSubstr("NaN")));
  EXPECT_THAT(text, HasSubstr("\"threads\": 1,"));
  const BenchmarkRun run = parse_google_benchmark(text);
  ASSERT_EQ(run.benchmarks.size(), 2);
  EXPECT_THAT(run.benchmarks[0].times, ElementsAre(625.825));
  EXPECT_EQ(run.hardware, read_google_benchmark(real_file).hardware);
}

TEST(Dates, BecomeUtc) {
  EXPECT_EQ(parse_date("2026-01-01T01:30:00.123+02:00"), "2025-12-31T23:30:00Z");
  EXPECT_EQ(parse_date("2026-01-01 01:30:00 -0100"), "2026-01-01T02:30:00Z");
  EXPECT_EQ(parse_date("2015/03/17-18:40:25"), "2015-03-17T18:40:25Z");
  EXPECT_EQ(parse_date("03/17/19 18:40:25"), "2019-03-17T18:40:25Z");
  EXPECT_EQ(parse_date("2026-02-03"), "2026-02-03T00:00:00Z");
  EXPECT_EQ(parse_date("2026-13-03"), std::nullopt);
  EXPECT_EQ(parse_date("yesterday"), std::nullopt);
}

TEST(Names, TieABenchmarkToItsPeersAndItsCurve) {
  const NameParts ours = parse_name("gdn/forward/cuda/16/length:8192/repeats:5/manual_time");
  const NameParts peer = parse_name("gdn/forward/cuda/peer:fla/16/length:8192");
  EXPECT_EQ(ours.op, "gdn");
  EXPECT_EQ(ours.peer, "");
  EXPECT_EQ(peer.peer, "fla");
  EXPECT_EQ(ours.work, peer.work);
  EXPECT_EQ(ours.curve, "gdn/forward/cuda/16");
  EXPECT_EQ(ours.length, 8192);
  EXPECT_EQ(parse_name("BM_sort/512/3").length, 512);
}

}  // namespace
}  // namespace seamcheck::perf
