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

// The files of all runs, oldest first within each hardware.
std::vector<std::filesystem::path> run_files(const std::filesystem::path& history);

// The files of the runs on this hardware, oldest first. Throws InvalidInput if there is none.
std::vector<std::filesystem::path> run_files(const std::filesystem::path& history,
                                             const std::string& hardware);

}  // namespace seamcheck::perf
