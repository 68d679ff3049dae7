#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "harness/perf/run.hpp"

namespace seamcheck::perf {

// gtest's fixtures have a member called Run.
using BenchmarkRun = Run;

inline const std::filesystem::path data_folder = PERF_DATA;

// Ten repetitions within half a percent of `time`.
inline Benchmark steady(const std::string& name, double time) {
  Benchmark benchmark{.name = name};
  for (int i = 0; i < 10; ++i) benchmark.times.push_back(time * (0.9955 + 0.001 * i));
  return benchmark;
}

inline Run run_of(std::vector<Benchmark> benchmarks, const std::string& date = "") {
  return {.hardware = "test card", .date = date, .benchmarks = std::move(benchmarks)};
}

// `first`, and five benchmarks that never change.
inline Run suite_with(const Benchmark& first) {
  Run run = run_of({first});
  for (const char* name : {"v", "w", "x", "y", "z"}) run.benchmarks.push_back(steady(name, 7));
  return run;
}

inline auto is_refused_with(const std::string& words) {
  return testing::ThrowsMessage<InvalidInput>(testing::HasSubstr(words));
}

class ScratchFolder {
 public:
  ScratchFolder() {
    std::string pattern = std::filesystem::temp_directory_path() / "seamcheck perf XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
    path = pattern;
  }
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  std::filesystem::path path;
};

}  // namespace seamcheck::perf
