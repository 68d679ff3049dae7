// A shell command that starts a Google Benchmark program.
#pragma once

#include <chrono>
#include <string>

#include "harness/perf/paired.hpp"

namespace seamcheck::perf {

// Each call starts a fresh process, with --benchmark_out and --benchmark_filter appended to the
// command. The process and its children are killed at the deadline, or when we end.
Program benchmark_command(const std::string& command,
                          std::chrono::steady_clock::time_point deadline);

}  // namespace seamcheck::perf
