// The file that holds one run of a history (format 1), described in docs/how-to/performance.md.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "harness/perf/run.hpp"

namespace seamcheck::perf {

std::string serialize_run(const Run& run);

// These ignore keys that they do not know, and throw InvalidInput.
Run parse_run(std::string_view text);
Run read_run_file(const std::filesystem::path& path);

// Reads a report of `seamcheck run --json`. Throws InvalidInput.
Conformance read_conformance(const std::filesystem::path& path);

}  // namespace seamcheck::perf
