// The regression gate: what has become of each benchmark in the latest run of its suite?
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/perf/timeline.hpp"

namespace seamcheck::perf {

struct GateOptions {
  double threshold = 0.05;     // the smallest change of the median that matters
  double significance = 0.01;  // the chance of a false alarm, shared among all the benchmarks
};

// The chance of settling a benchmark as fine when it is slower by just the threshold.
inline constexpr double miss_chance = 0.05;

// In the order of the reports: the most pressing first.
enum class Outcome {
  wrong,   // its error is over its limit
  broken,  // it reports an error, and has not always done so
  vanished,
  slower,     // above the threshold, and clearly above no change
  suspect,    // above the threshold, but not clearly above no change
  unsettled,  // below the threshold, but not clearly
  errored,    // it has always reported an error
  accepted,
  faster,
  added,
  unchanged,  // clearly below the threshold
};

const char* to_string(Outcome outcome);

struct Change {
  std::string name;
  Outcome outcome = Outcome::unsettled;
  bool peer = false;             // a peer is reported, and never decides the gate
  std::optional<Spread> before;  // at the level that it is held to
  std::optional<Spread> after;
  double ratio = 1;  // after over before
  std::string error;
  std::vector<int> steps;  // the runs that started a new level

  bool fails() const { return !peer && outcome <= Outcome::slower; }
};

struct Comparison {
  GateOptions options;
  std::string hardware;
  std::string old_label;  // commit and date, where known
  std::string new_label;
  std::string acceptance_key;      // of the new run; empty if no line could name it
  std::vector<Change> changes;     // a removal that was accepted earlier has none
  std::vector<std::string> notes;  // other things that differ, and could explain a change
  std::string needed;              // what would settle the rest

  int count(Outcome outcome) const;
  // 1 if a change fails; else 2 if one is suspect, or unless most are settled; else 0.
  int exit_code() const;
};

// Judges the suite whose latest run is `run` against all its earlier runs.
Comparison judge(const Timeline& timeline, int run, const GateOptions& options = {});

// Throws InvalidInput if the hardware differs.
Comparison compare(Run before, Run after, const GateOptions& options = {},
                   const std::vector<Acceptance>& accepted = {});

// Judges `after` against the other runs on its hardware whose commits start with `baseline`, and
// only the benchmarks that match `only`. Throws InvalidInput if there is no such run.
Comparison compare_with_history(const std::filesystem::path& history, Run after,
                                const GateOptions& options = {}, const std::string& baseline = "",
                                const std::string& only = "*");

// Drops the benchmarks that do not match.
Run selected(Run run, const std::string& pattern);

std::string render_text(const Comparison& comparison);

// Short enough for a comment on a pull request.
inline constexpr const char* markdown_mark = "### Performance: *- Hardware: `";
std::string render_markdown(const Comparison& comparison);

}  // namespace seamcheck::perf
