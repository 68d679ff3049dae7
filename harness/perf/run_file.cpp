#include "harness/perf/run_file.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "harness/perf/json_input.hpp"

namespace seamcheck::perf {
namespace {

constexpr int format_version = 1;

std::string dump(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json to_json(const Benchmark& benchmark) {
  Json result = {{"name", benchmark.name}};
  if (!benchmark.times.empty()) result["times_ns"] = benchmark.times;
  if (const std::optional<Aggregates>& aggregates = benchmark.aggregates) {
    result["aggregates"] = {{"median_ns", aggregates->median},
                            {"mean_ns", aggregates->mean},
                            {"stddev_ns", aggregates->standard_deviation},
                            {"repetitions", aggregates->repetitions}};
  }
  if (!benchmark.counters.empty()) result["counters"] = benchmark.counters;
  if (!benchmark.error.empty()) result["error"] = benchmark.error;
  return result;
}

void require_version(const Json& file, const char* key, std::string_view what) {
  const Json& version = member(file, key);
  if (version.is_null()) throw InvalidInput(fmt::format("not {}: it has no '{}'", what, key));
  if (as_number(version) != format_version) {
    throw InvalidInput(fmt::format("its format is {}, and this release of Seamcheck reads {}",
                                   dump(version).substr(0, 40), format_version));
  }
}

double number_from(const Json& value, const char* what, double least) {
  const std::optional<double> number = as_number(value);
  if (!number || *number < least || *number > 1e30) {
    throw InvalidInput(fmt::format("'{}' holds {}", what, dump(value).substr(0, 40)));
  }
  return *number;
}

double time_from(const Json& value, const char* what) { return number_from(value, what, 1e-30); }

int64_t count_from(const Json& object, const char* key) {
  return static_cast<int64_t>(std::min(number_from(member(object, key), key, 0), 1e18));
}

std::map<std::string, double> numbers_from(const Json& object) {
  std::map<std::string, double> numbers;
  for (const auto& [key, value] : object.items()) {
    if (const auto number = as_number(value)) numbers[key] = *number;
  }
  return numbers;
}

Benchmark benchmark_from(const Json& result) {
  Benchmark benchmark{.name = as_text(member(result, "name")),
                      .counters = numbers_from(member(result, "counters")),
                      .error = as_text(member(result, "error"))};
  for (const Json& time : member(result, "times_ns")) {
    benchmark.times.push_back(time_from(time, "times_ns"));
  }
  const Json& aggregates = member(result, "aggregates");
  if (benchmark.times.empty() && !aggregates.is_null()) {
    benchmark.aggregates = {time_from(member(aggregates, "median_ns"), "median_ns"),
                            time_from(member(aggregates, "mean_ns"), "mean_ns"),
                            number_from(member(aggregates, "stddev_ns"), "stddev_ns", 0),
                            count_from(aggregates, "repetitions")};
  }
  return benchmark;
}

// A report and its summary in a history share these keys.
Conformance conformance_from(const Json& report) {
  Conformance conformance{.backend = as_text(member(report, "backend")),
                          .device = as_text(member(report, "device"))};
  for (const char* status : {"pass", "fail", "unsupported", "error"}) {
    conformance.counts[status] = count_from(member(report, "summary"), status);
  }
  return conformance;
}

}  // namespace

std::string serialize_run(const Run& run) {
  Json head = {{"seamcheck_history", format_version},
               {"hardware", run.hardware},
               {"date", run.date},
               {"commit", run.commit},
               {"context", run.context}};
  if (const std::optional<Conformance>& summary = run.conformance) {
    head["conformance"] = {{"backend", summary->backend},
                           {"device", summary->device},
                           {"summary", summary->counts},
                           {"worst_ratio", summary->worst_ratio}};
  }
  // One result a line, for grep and diff.
  std::string text = dump(head);
  text.back() = ',';
  text += "\"results\":[";
  for (const Benchmark& benchmark : run.benchmarks) {
    text += (text.back() == '[' ? "\n" : ",\n") + dump(to_json(benchmark));
  }
  return text + "\n]}\n";
}

Run parse_run(std::string_view text) {
  const Json file = parse_json(text);
  require_version(file, "seamcheck_history", "a run of a history");
  Run run{.hardware = as_text(member(file, "hardware")),
          .date = as_text(member(file, "date")),
          .commit = as_text(member(file, "commit"))};
  if (run.hardware.empty()) throw InvalidInput("'hardware' is missing");
  for (const auto& [key, value] : member(file, "context").items()) {
    run.context[key] = as_text(value);
  }
  std::set<std::string> names;
  for (const Json& result : member(file, "results")) {
    run.benchmarks.push_back(benchmark_from(result));
    const std::string& name = run.benchmarks.back().name;
    if (name.empty() || !names.insert(name).second) {
      throw InvalidInput(fmt::format("result {} has no name of its own", run.benchmarks.size()));
    }
  }
  if (run.benchmarks.empty()) throw InvalidInput("'results' is missing or empty");
  if (const Json& summary = member(file, "conformance"); !summary.is_null()) {
    run.conformance = conformance_from(summary);
    run.conformance->worst_ratio = numbers_from(member(summary, "worst_ratio"));
  }
  return run;
}

Run read_run_file(const std::filesystem::path& path) { return parse_file(path, parse_run); }

Conformance read_conformance(const std::filesystem::path& path) {
  return parse_file(path, [](std::string_view text) {
    const Json report = parse_json(text);
    require_version(report, "seamcheck_report", "a report of `seamcheck run --json`");
    Conformance conformance = conformance_from(report);
    for (const Json& judged : member(report, "cases")) {
      const Json& written = member(judged, "worst_ratio");
      const std::optional<double> ratio = written == "inf" ? infinite_ratio : as_number(written);
      // A case that was not judged has no ratio, though a report may say 0.
      if (!ratio || member(judged, "status") == "unsupported") continue;
      double& worst = conformance.worst_ratio[as_text(member(judged, "op"))];
      worst = std::max(worst, std::min(*ratio, infinite_ratio));
    }
    return conformance;
  });
}

}  // namespace seamcheck::perf
