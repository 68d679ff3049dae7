// A folder of past runs: HARDWARE/DATE-ORDER-HASH.json, one file for each run.
//
// There is no index and no lock. A run is one file that appears whole, and its name depends on its
// content, so two writers cannot lose each other's runs and two copies of a history merge in git.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "harness/perf/run.hpp"

namespace seamcheck::perf {

struct StoredRun {
  std::filesystem::path path;
  bool was_present = false;
};

// A run without a date gets the present. Adding a run again changes nothing, except that it may
// bring a conformance report. Throws InvalidInput.
StoredRun add_run(const std::filesystem::path& history, Run run);

// The files of all runs, oldest first within each hardware. Throws InvalidInput without a folder.
std::vector<std::filesystem::path> run_files(const std::filesystem::path& history);

// The latest run on the hardware of `run` that has one of its benchmarks, and whose commit starts
// with `commit`; `run` itself only if there is no other. Throws InvalidInput if there is none.
Run find_baseline(const std::filesystem::path& history, const Run& run,
                  const std::string& commit = "");

}  // namespace seamcheck::perf
