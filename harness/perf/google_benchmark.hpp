// Google Benchmark's JSON, in and out.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "harness/perf/run.hpp"

namespace seamcheck::perf {

// Times and counters are kept to six digits. Skipped benchmarks are left out. Throws InvalidInput.
Run parse_google_benchmark(std::string_view text);
Run read_google_benchmark(const std::filesystem::path& path);

// Strict JSON with one row for each timed benchmark, holding its median in nanoseconds: for tools
// that would take every repetition and aggregate for a benchmark of its own.
inline constexpr const char* export_mark = R"({"seamcheck_export")";
std::string export_medians(const std::filesystem::path& path);

}  // namespace seamcheck::perf
