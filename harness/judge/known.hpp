// The failures that a team knows of, so that the suite can stay on while they are open.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cases/case.hpp"
#include "cases/words.hpp"
#include "harness/judge/verdict.hpp"

namespace seamcheck {

// A file with one pattern on each line, and perhaps a `# reason`. A line that is a whole
// descriptor, as reports print it, stands for that case alone. One with the op `model` or the
// key `way` is about the model check.
class KnownFailures {
 public:
  // An empty path lists nothing. Throws InvalidInput, naming the line.
  explicit KnownFailures(const std::filesystem::path& path);

  // Makes a listed failure `known`. Not for several threads at once.
  void review(const Case& c, Verdict& verdict);
  void review_model(Verdict& verdict);

  // The lines that have matched a passing case, no failing one, and none that was not run.
  std::vector<std::string> stale_lines(const std::vector<Case>& not_run = {}) const;

 private:
  struct Line {
    std::string text;
    std::string reason;
    std::string descriptor;
    std::optional<Pattern> pattern;
    cases::Words model;  // In place of `pattern`.
    bool met_pass = false;
    bool met_failure = false;

    void meet(Verdict& verdict, bool failed);
  };
  std::vector<Line> lines_;
};

// Drops the report's stale lines from the file, and adds its failures, which then count as known.
void update_known_failures(const std::filesystem::path& path, Report& report);

}  // namespace seamcheck
