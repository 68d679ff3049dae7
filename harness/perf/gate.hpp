// The regression gate: which benchmarks of a run are clearly slower than in another?
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/perf/run.hpp"
#include "harness/perf/statistics.hpp"

namespace seamcheck::perf {

struct GateOptions {
  double threshold = 0.05;     // the smallest change of the median that matters
  double significance = 0.01;  // the chance of a false alarm, shared among all the benchmarks
};

// In the order of the reports: the most pressing first.
enum class Outcome {
  slower,        // above the threshold, and clear
  broken,        // it had a time, and now reports an error
  inconclusive,  // past the threshold in either direction, but not clear
  vanished,
  errored,  // it reports an error, and had no time before either
  faster,
  added,
  unchanged,  // within the threshold
};

struct Change {
  std::string name;
  Outcome outcome = Outcome::unchanged;
  bool peer = false;  // a peer is reported, and never fails the gate
  std::optional<Spread> before;
  std::optional<Spread> after;
  double ratio = 1;  // of the medians, after over before
  std::string error;

  bool fails() const { return !peer && (outcome == Outcome::slower || outcome == Outcome::broken); }
};

struct Comparison {
  GateOptions options;
  std::string hardware;
  std::string old_label;  // commit and date, where known
  std::string new_label;
  std::vector<Change> changes;     // by outcome, then the largest slowdown first
  std::vector<std::string> notes;  // other things that differ, and could explain a change

  bool fails() const;
  int count(Outcome outcome) const;
};

// The changes of the benchmarks of `after`, in their order. `before[i]` is the earlier result of
// `after[i]`, or null.
std::vector<Change> judge_changes(const std::vector<const Benchmark*>& before,
                                  const std::vector<Benchmark>& after, const GateOptions& options);

// Throws InvalidInput if the hardware differs, or if no benchmark can be compared.
Comparison compare(const Run& before, const Run& after, const GateOptions& options = {});

std::string render_text(const Comparison& comparison);

// Short enough for a comment on a pull request.
std::string render_markdown(const Comparison& comparison);

}  // namespace seamcheck::perf
