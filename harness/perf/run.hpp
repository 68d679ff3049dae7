// One run of a benchmark program, reduced to what the gate and the dashboard need.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace seamcheck::perf {

// The counter that says how wrong a result is. Above 1, it fails.
inline constexpr const char* error_counter = "error_over_limit";
inline constexpr double infinite_ratio = 1e30;  // JSON has no infinity

// What is left of the repetitions in a file that holds aggregates only.
struct Aggregates {
  double median = 0;
  double mean = 0;
  double standard_deviation = 0;
  int64_t repetitions = 0;  // 0 when the spread is unknown

  bool operator==(const Aggregates&) const = default;
};

// All times are real time, in nanoseconds, and positive.
struct Benchmark {
  std::string name;
  std::vector<double> times;               // one for each repetition
  std::optional<Aggregates> aggregates;    // only when `times` is empty
  std::map<std::string, double> counters;  // medians, but the worst of `error_counter`
  std::string error;                       // why a repetition has no time

  bool timed() const { return !times.empty() || aggregates.has_value(); }
  bool operator==(const Benchmark&) const = default;
};

// The summary of a report of `seamcheck run --json`.
struct Conformance {
  std::string backend;
  std::string device;
  std::map<std::string, int64_t> counts;      // by status
  std::map<std::string, double> worst_ratio;  // error over limit, by op
};

struct Run {
  std::string hardware;  // runs are compared only when this is equal
  std::string date;      // UTC, as 2026-01-31T23:59:59Z; empty if unknown
  std::string commit;
  std::map<std::string, std::string> context;  // the scalars of Google Benchmark's context
  std::vector<Benchmark> benchmarks;           // names are unique
  std::optional<Conformance> conformance;

  // Empty if the key is absent.
  std::string context_value(const std::string& key) const;
};

// Whether both were read from one result file.
inline bool is_same_measurement(const Run& a, const Run& b) {
  return a.context == b.context && a.benchmarks == b.benchmarks;
}

// The parts of a name such as attention/forward/cuda/peer:cudnn/d128/length:8192.
struct NameParts {
  std::string op;
  std::string peer;    // empty for the project's own benchmarks
  std::string work;    // equal for a benchmark and its peers
  std::string curve;   // `work` without its length
  int64_t length = 0;  // 0 if there is none
};

NameParts parse_name(std::string_view name);

// Reads ISO 8601, or the forms of older Google Benchmark releases, into the form of Run::date.
// A time without a zone is taken as UTC.
std::optional<std::string> parse_date(const std::string& text);

std::string current_date();

}  // namespace seamcheck::perf
