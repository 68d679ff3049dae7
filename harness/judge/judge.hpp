// The one way from a case or a file to a verdict, for the command line, tests and benchmarks alike.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "cases/case.hpp"
#include "core/executor.hpp"
#include "core/observation.hpp"
#include "harness/judge/verdict.hpp"

namespace seamcheck {

// Called after each verdict, from one thread at a time.
using Progress = std::function<void(const Verdict&, std::size_t done, std::size_t total)>;

struct RunOptions {
  int jobs = 0;  // Cases judged at once, each by an executor of its own; 0 chooses.
  bool stop_at_first_failure = false;  // The report then ends with the first in `cases`.
  bool explain = true;                 // Shrinks and diagnoses the first failure of each kind.
  std::string required;  // A Pattern. If given, a matching case fails when it is unsupported.
  std::string command = "seamcheck run";            // What repeats a case, less its --case.
  std::function<void(const BackendInfo&)> started;  // Called once the backend is known.
  Progress progress;
  std::string known;  // The path of a file of known failures.
  // Else a known failure may be in another part of the run, and is not missed.
  bool is_whole = true;
  std::vector<Case> unselected;  // Nor is one whose line matches any of these.
};

// Verdicts come in the order of `cases`.
Report run_cases(const std::vector<Case>& cases, const ExecutorFactory& backend,
                 const RunOptions& options = {});

struct CheckOptions {
  int64_t sample = 0;  // If positive, the rows at every edge and this many others are judged.
  std::string known;
  Progress progress;
  // Called with a sampled verdict, before a large file is judged whole.
  std::function<void(const Verdict&)> provisional;
};

// Judges and diagnoses one call. Throws InvalidInput if it is invalid, or if its pass would prove
// nothing.
Verdict check_observation(const Observation& observation, const CheckOptions& options = {});

// One verdict for each dump among these files and folders.
Report check_files(const std::vector<std::filesystem::path>& paths,
                   const CheckOptions& options = {});

// The cores that this process may use.
int usable_cores();

// `text` as one word of a POSIX shell.
std::string shell_word(const std::string& text);

}  // namespace seamcheck
