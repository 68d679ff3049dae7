#include "harness/perf/google_benchmark.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/text.hpp"
#include "harness/perf/json_input.hpp"
#include "harness/perf/statistics.hpp"
#include "harness/report/page/page.hpp"

namespace seamcheck::perf {
namespace {

// Further digits are noise, and would double the size of a history.
double six_digits(double value) { return page::rounded(value, 6); }

bool is_true(const Json& value) { return normalized(as_text(value)) == "true" || value == 1; }

double nanoseconds_per_unit(const Json& row) {
  static const std::map<std::string, double> units = {
      {"", 1}, {"ns", 1}, {"us", 1e3}, {"\u00b5s", 1e3}, {"\u03bcs", 1e3}, {"ms", 1e6}, {"s", 1e9}};
  const std::string unit = normalized(as_text(member(row, "time_unit")));
  const auto found = units.find(unit);
  if (found == units.end()) {
    throw InvalidInput(fmt::format("time_unit '{}' is not ns, us, ms or s", unit));
  }
  return found->second;
}

// In nanoseconds. NaN for a NaN, which parse_json has made null.
double real_time_of(const Json& row) {
  if (!row.contains("real_time")) throw InvalidInput("real_time is missing");
  const Json& value = member(row, "real_time");
  if (value.is_null()) return NAN;
  const std::optional<double> time = as_number(value);
  if (!time || *time < 0) {
    throw InvalidInput(fmt::format("real_time {} is not a time", value.dump().substr(0, 40)));
  }
  return six_digits(*time * nanoseconds_per_unit(row));
}

// The bounds keep every ratio and square of two times finite.
bool is_usable_time(double nanoseconds) { return nanoseconds > 1e-30 && nanoseconds < 1e30; }

struct RowName {
  std::string benchmark;
  std::string aggregate;  // empty for a repetition
};

RowName name_of(const Json& row) {
  const std::string name = as_text(member(row, "name"));
  const std::string run_type = normalized(as_text(member(row, "run_type")));
  RowName result{as_text(member(row, "run_name")), as_text(member(row, "aggregate_name"))};
  if (result.benchmark.empty()) result.benchmark = name;
  if (result.benchmark.empty()) throw InvalidInput("the name is missing");
  if (run_type == "iteration") return {result.benchmark, ""};

  // Releases before 1.5 mark an aggregate only by the end of its name.
  static const std::set<std::string> known = {"mean", "median", "stddev", "cv", "BigO", "RMS"};
  const std::size_t cut = name.rfind('_');
  const std::string suffix = cut == std::string::npos || cut == 0 ? "" : name.substr(cut + 1);
  if (result.aggregate.empty() && (run_type == "aggregate" || known.contains(suffix))) {
    result.aggregate = suffix;
  }
  if (!suffix.empty() && suffix == result.aggregate && !row.contains("run_name")) {
    result.benchmark = name.substr(0, cut);
  }
  return result;
}

// Gathers the rows of one benchmark, which may be interleaved with those of others.
class BenchmarkRows {
 public:
  explicit BenchmarkRows(const std::string& name) { benchmark_.name = name; }

  void add(const Json& row, const std::string& aggregate) {
    // One wrong repetition is enough, and a NaN or an infinity is as wrong as can be.
    if (row.contains(error_counter) && aggregate != "stddev") {
      const double ratio = as_number(member(row, error_counter)).value_or(infinite_ratio);
      worst_error_ = std::max(worst_error_.value_or(ratio), ratio);
    }
    if (is_true(member(row, "error_occurred"))) {
      benchmark_.error = as_text(member(row, "error_message"));
      if (benchmark_.error.empty()) benchmark_.error = "an error occurred";
    } else if (!aggregate.empty()) {
      aggregates_[aggregate] = {&row, real_time_of(row)};
    } else if (const double time = real_time_of(row); is_usable_time(time)) {
      benchmark_.times.push_back(time);
      add_counters(row);
    }
  }

  Benchmark finish() {
    if (benchmark_.times.empty()) use_aggregates();
    if (!benchmark_.timed() && benchmark_.error.empty()) benchmark_.error = "no positive time";
    for (const auto& [name, values] : counters_) {
      benchmark_.counters[name] = six_digits(median(values));
    }
    if (worst_error_) {
      benchmark_.counters[error_counter] =
          six_digits(std::clamp(*worst_error_, 0.0, infinite_ratio));
    }
    return std::move(benchmark_);
  }

 private:
  struct AggregateRow {
    const Json* row = nullptr;
    double time = NAN;
  };

  void add_counters(const Json& row) {
    static const std::set<std::string> not_counters = {"family_index", "per_family_instance_index",
                                                       "repetitions",  "repetition_index",
                                                       "real_time",    "name",
                                                       "run_name",     "label"};
    for (const auto& [name, value] : row.items()) {
      const std::optional<double> given = as_number(value);
      if (!given || not_counters.contains(name)) continue;
      const double number = *given * (name == "cpu_time" ? nanoseconds_per_unit(row) : 1);
      if (std::abs(number) < 1e300) counters_[name].push_back(number);
    }
  }

  void use_aggregates() {
    const AggregateRow mean = aggregates_["mean"];
    const AggregateRow centre = aggregates_.contains("median") ? aggregates_["median"] : mean;
    if (!is_usable_time(centre.time)) return;
    add_counters(*centre.row);
    Aggregates result{.median = centre.time, .mean = centre.time};
    const double deviation = aggregates_["stddev"].time;
    if (is_usable_time(mean.time) && (deviation == 0 || is_usable_time(deviation))) {
      const double count = as_number(member(*mean.row, "repetitions")).value_or(0);
      result.mean = mean.time;
      result.standard_deviation = deviation;
      result.repetitions = static_cast<int64_t>(std::clamp(count, 0.0, 1e9));
    }
    benchmark_.aggregates = result;
  }

  Benchmark benchmark_;
  std::optional<double> worst_error_;
  std::map<std::string, AggregateRow> aggregates_;
  std::map<std::string, std::vector<double>> counters_;
};

std::vector<Benchmark> read_rows(const Json& rows) {
  static const std::set<std::string> used = {"", "mean", "median", "stddev"};
  std::vector<BenchmarkRows> gathered;
  std::map<std::string, std::size_t> index;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const Json& row = rows[i];
    try {
      const RowName name = name_of(row);
      if (!used.contains(name.aggregate) || is_true(member(row, "skipped"))) continue;
      const auto [entry, is_new] = index.try_emplace(name.benchmark, gathered.size());
      if (is_new) gathered.emplace_back(name.benchmark);
      gathered[entry->second].add(row, name.aggregate);
    } catch (const InvalidInput& error) {
      throw InvalidInput(fmt::format("benchmark row {} ('{}'): {}", i + 1,
                                     as_text(member(row, "name")).substr(0, 200), error.what()));
    }
  }
  std::vector<Benchmark> benchmarks;
  benchmarks.reserve(gathered.size());
  for (BenchmarkRows& one : gathered) benchmarks.push_back(one.finish());
  return benchmarks;
}

std::string first_value(const Run& run, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (std::string value = run.context_value(key); !value.empty()) return value;
  }
  return "";
}

// Histories are keyed by this text, so it must never change for a given context. The host name
// and the clock rate are left out: both vary among identical CI machines.
std::string describe_hardware(const Run& run, const Json& context) {
  std::string text;
  const auto append = [&text](const std::string& part) {
    if (!part.empty()) text += text.empty() ? part : ", " + part;
  };
  append(first_value(run, {"card", "gpu", "gpu_name", "gpu_model", "device_name", "device"}));
  append(first_value(run, {"cpu_model", "cpu_name", "cpu"}));
  if (const auto count = as_number(member(context, "num_cpus"))) {
    append(fmt::format("{} CPUs", *count));
  }
  std::string caches;
  for (const Json& cache : member(context, "caches")) {
    if (const auto size = as_number(member(cache, "size"))) {
      caches += fmt::format("{}{}", caches.empty() ? "caches " : "/", *size / 1024);
    }
  }
  if (!caches.empty()) append(caches + " KiB");
  return text.empty() ? "unknown hardware" : text;
}

Run read_run(const Json& file) {
  const Json& rows = member(file, "benchmarks");
  if (!rows.is_array()) {
    throw InvalidInput(file.contains("seamcheck_history")
                           ? "this is one run of a history; name the history's folder instead"
                           : "not Google Benchmark JSON: it has no 'benchmarks' array");
  }
  Run run;
  run.benchmarks = read_rows(rows);
  if (run.benchmarks.empty()) throw InvalidInput("it holds no benchmark that ran");

  const Json& context = member(file, "context");
  for (const auto& [key, value] : context.items()) {
    if (std::string scalar = as_text(value); !scalar.empty()) run.context[key] = std::move(scalar);
  }
  run.hardware = describe_hardware(run, context);
  run.date = parse_date(run.context_value("date")).value_or("");
  run.commit = first_value(run, {"commit", "git_commit", "git_sha", "revision"});
  return run;
}

}  // namespace

Run parse_google_benchmark(std::string_view text) { return read_run(parse_json(text)); }

Run read_google_benchmark(const std::filesystem::path& path) {
  return parse_file(path, parse_google_benchmark);
}

std::string export_medians(const std::filesystem::path& path) {
  Json source;
  const Run run = parse_file(path, [&source](std::string_view text) {
    source = parse_json(text);
    return read_run(source);
  });
  Json context = member(source, "context");
  if (!context.is_object()) context = Json::object();
  if (!context["caches"].is_array()) context["caches"] = Json::array();  // Bencher requires it
  Json rows = Json::array();
  for (const Benchmark& benchmark : run.benchmarks) {
    if (!benchmark.timed()) continue;
    Json row = benchmark.counters;
    row["name"] = row["run_name"] = benchmark.name;
    row["run_type"] = "iteration";
    row["real_time"] = spread_of(benchmark).median;
    row["time_unit"] = "ns";
    for (const char* count : {"iterations", "threads"}) {
      row[count] = std::llround(std::clamp(row.value(count, 1.0), 1.0, 1e18));
    }
    rows.push_back(std::move(row));
  }
  const page::Json file = {{"seamcheck_export", 1}, {"context", context}, {"benchmarks", rows}};
  return file.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace seamcheck::perf
