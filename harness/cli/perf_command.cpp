// `seamcheck perf`: the benchmark history, the regression gate and the dashboard.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <memory>

#include "core/error.hpp"
#include "core/files.hpp"
#include "core/text.hpp"
#include "harness/perf/dashboard.hpp"
#include "harness/perf/gate.hpp"
#include "harness/perf/google_benchmark.hpp"
#include "harness/perf/history.hpp"
#include "harness/perf/run_file.hpp"

namespace seamcheck::cli {
namespace {

namespace fs = std::filesystem;

struct PerfFlags {
  std::vector<std::string> files;
  std::string old_path;
  std::string new_path;
  std::string history = "perf-history";
  std::string conformance;
  std::string commit;
  std::string date;
  std::string hardware;
  std::string threshold = "5";
  std::string significance = "0.01";
  std::string markdown;
  std::string page = "dashboard.html";
  std::string exported = "-";
  std::string chart_library;
};

perf::GateOptions gate_options(const PerfFlags& flags) {
  std::string percent = normalized(flags.threshold);
  if (percent.ends_with('%')) percent.pop_back();
  const perf::GateOptions options{parse_real("--threshold", percent) / 100,
                                  parse_real("--significance", flags.significance)};
  if (!(options.threshold >= 0 && options.threshold <= 100)) {
    throw InvalidInput("--threshold is a percentage from 0 to 10000, not " + flags.threshold);
  }
  if (!(options.significance > 0 && options.significance < 1)) {
    throw InvalidInput("--significance is a chance between 0 and 1, not " + flags.significance);
  }
  return options;
}

perf::Run read_results(const std::string& path, const PerfFlags& flags) {
  perf::Run run = perf::read_google_benchmark(path);
  if (!flags.hardware.empty()) run.hardware = flags.hardware;
  return run;
}

// "-" is the standard output.
void write_output(const std::string& path, const std::string& content,
                  const std::vector<std::string>& inputs) {
  if (path == "-") {
    fmt::print("{}", content);
    return;
  }
  for (const std::string& input : inputs) {
    std::error_code absent;
    if (fs::equivalent(path, input, absent)) {
      throw InvalidInput(path + " is an input; name another file for the output");
    }
  }
  write_file_atomically(path, content);
}

void add_runs(const PerfFlags& flags) {
  const std::optional<std::string> date = perf::parse_date(flags.date);
  if (!flags.date.empty() && !date) {
    throw InvalidInput("--date takes ISO 8601, such as 2026-01-31T12:00:00Z, not " + flags.date);
  }
  std::optional<perf::Conformance> conformance;
  if (!flags.conformance.empty()) conformance = perf::read_conformance(flags.conformance);
  std::vector<perf::Run> runs;  // all are read first, so that a bad file stores nothing
  runs.reserve(flags.files.size());
  for (const std::string& file : flags.files) runs.push_back(read_results(file, flags));

  for (perf::Run& run : runs) {
    if (date) run.date = *date;
    if (!flags.commit.empty()) run.commit = flags.commit;
    run.conformance = conformance;
    const perf::StoredRun stored = perf::add_run(flags.history, run);
    fmt::print("{} {} benchmark{} in {}\n", stored.was_present ? "already had" : "stored",
               run.benchmarks.size(), run.benchmarks.size() == 1 ? "" : "s", stored.path.string());
  }
}

int compare_runs(const PerfFlags& flags) {
  const perf::GateOptions options = gate_options(flags);
  std::error_code absent;
  const bool from_history = fs::is_directory(flags.old_path, absent);
  if (!from_history && !flags.commit.empty()) {
    throw InvalidInput("--baseline picks a run of a history, but OLD is not a folder");
  }
  const perf::Run after = read_results(flags.new_path, flags);
  const perf::Run before = from_history ? perf::find_baseline(flags.old_path, after, flags.commit)
                                        : read_results(flags.old_path, flags);
  const perf::Comparison comparison = perf::compare(before, after, options);
  if (flags.markdown != "-") fmt::print("{}", perf::render_text(comparison));
  if (!flags.markdown.empty()) {
    write_output(flags.markdown, perf::render_markdown(comparison),
                 {flags.old_path, flags.new_path});
  }
  return comparison.fails() ? 1 : 0;
}

void write_dashboard(const PerfFlags& flags) {
  const perf::Dashboard dashboard =
      perf::render_dashboard(flags.history, {gate_options(flags), flags.chart_library});
  for (const std::string& reason : dashboard.unreadable) {
    fmt::print(stderr, "warning: left out {}\n", reason);
  }
  write_output(flags.page, dashboard.html, {flags.chart_library});
  if (flags.page == "-") return;
  fmt::print("wrote {} from {} run{}\n", flags.page, dashboard.runs,
             dashboard.runs == 1 ? "" : "s");
}

// The help shows its default, if it has one.
void add_text_option(CLI::App& command, const std::string& names, const std::string& type,
                     std::string& value, const std::string& help) {
  command.add_option(names, value, help)->type_name(type)->capture_default_str();
}

void add_gate_flags(CLI::App& command, PerfFlags& flags) {
  add_text_option(command, "--threshold", "PERCENT", flags.threshold,
                  "The smallest slowdown of the median that matters");
  add_text_option(command, "--significance", "CHANCE", flags.significance,
                  "The chance of a false alarm, over all benchmarks together");
}

}  // namespace

void add_perf_command(CLI::App& app, int& exit_code) {
  const auto flags = std::make_shared<PerfFlags>();
  const std::string hardware_help = "A name for the hardware, in place of the files' description";
  CLI::App& perf = *app.add_subcommand("perf", "Benchmark history, regression gate and dashboard");
  perf.require_subcommand(1);

  CLI::App& add = *perf.add_subcommand("add", "Store benchmark results in a history");
  add.add_option("FILE", flags->files, "Google Benchmark JSON; each file is one run")->required();
  add_text_option(add, "--history", "FOLDER", flags->history, "The history; made if it is missing");
  add_text_option(add, "--conformance", "FILE", flags->conformance,
                  "A report of `seamcheck run --json`");
  add_text_option(add, "--commit", "TEXT", flags->commit, "The revision, in place of the file's");
  add_text_option(add, "--date", "DATE", flags->date,
                  "The date that orders runs, in place of the file's");
  add_text_option(add, "--hardware", "NAME", flags->hardware, hardware_help);
  add.callback([flags] { add_runs(*flags); });

  CLI::App& compare = *perf.add_subcommand("compare", "Exit with 1 if NEW is clearly slower");
  compare.add_option("OLD", flags->old_path, "Google Benchmark JSON, or a history")->required();
  compare.add_option("NEW", flags->new_path, "Google Benchmark JSON")->required();
  add_gate_flags(compare, *flags);
  add_text_option(compare, "--markdown", "FILE", flags->markdown,
                  "Write Markdown for a pull request; - prints it");
  add_text_option(compare, "--baseline", "COMMIT", flags->commit,
                  "Use this commit's run of the history, rather than the latest");
  add_text_option(compare, "--hardware", "NAME", flags->hardware, hardware_help);
  compare.callback([flags, &exit_code] { exit_code = compare_runs(*flags); });

  CLI::App& dashboard = *perf.add_subcommand("dashboard", "Write a history as one static page");
  add_text_option(dashboard, "HISTORY,--history", "FOLDER", flags->history, "The history");
  add_text_option(dashboard, "-o,--output", "FILE", flags->page, "The page");
  add_gate_flags(dashboard, *flags);
  add_text_option(dashboard, "--chart-library", "FILE", flags->chart_library,
                  "Chart.js 3 or 4, in place of the copy found at build time");
  dashboard.callback([flags] { write_dashboard(*flags); });

  CLI::App& medians =
      *perf.add_subcommand("export", "Keep only medians, for github-action-benchmark or Bencher");
  medians.add_option("FILE", flags->new_path, "Google Benchmark JSON")->required();
  add_text_option(medians, "-o,--output", "FILE", flags->exported, "The result; - prints it");
  medians.callback([flags] {
    write_output(flags->exported, perf::export_medians(flags->new_path), {flags->new_path});
  });
}

}  // namespace seamcheck::cli
