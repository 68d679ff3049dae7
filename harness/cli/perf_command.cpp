// `seamcheck perf`: the benchmark history, the regression gate and the dashboard.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <memory>
#include <random>

#include "core/error.hpp"
#include "core/files.hpp"
#include "core/text.hpp"
#include "harness/perf/benchmark_command.hpp"
#include "harness/perf/dashboard.hpp"
#include "harness/perf/gate.hpp"
#include "harness/perf/google_benchmark.hpp"
#include "harness/perf/history.hpp"
#include "harness/perf/run_file.hpp"
#include "harness/report/report_files.hpp"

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
  std::string baseline;
  std::string accepted_in;
  std::string only = "*";
  std::string seconds = "600";
  std::string date;
  std::string hardware;
  std::string threshold = "5";
  std::string significance = "0.01";
  std::string markdown;
  std::string page = "dashboard.html";
  std::string exported = "-";
  std::string chart_library;
  bool force = false;
};

perf::GateOptions gate_options(const PerfFlags& flags) {
  std::string percent = normalized(flags.threshold);
  if (percent.ends_with('%')) percent.pop_back();
  const perf::GateOptions options{parse_real("--threshold", percent) / 100,
                                  parse_real("--significance", flags.significance)};
  if (!(options.threshold > 0 && options.threshold <= 100)) {
    throw InvalidInput("--threshold is a percentage above 0 and up to 10000, not " +
                       flags.threshold);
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
void claim(const std::string& path, std::string_view mark, const PerfFlags& flags) {
  if (path.empty() || path == "-") return;
  for (const std::string& input : {flags.old_path, flags.new_path, flags.chart_library}) {
    std::error_code absent;
    if (fs::equivalent(path, input, absent)) {
      throw InvalidInput(path + " is an input; name another file for the output");
    }
  }
  claim_output(path, mark, flags.force);
}

void write_output(const std::string& path, const std::string& content) {
  if (path == "-") {
    fmt::print("{}", content);
  } else {
    write_file_atomically(path, content);
  }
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

std::vector<perf::Acceptance> accepted_changes(const PerfFlags& flags) {
  if (flags.accepted_in.empty()) return {};
  return perf::read_accepted(flags.accepted_in);
}

perf::Comparison compare_runs(const PerfFlags& flags) {
  const perf::GateOptions options = gate_options(flags);
  perf::Run after = read_results(flags.new_path, flags);
  if (!flags.commit.empty()) after.commit = flags.commit;
  if (std::error_code absent; fs::is_directory(flags.old_path, absent)) {
    if (!flags.accepted_in.empty()) throw InvalidInput("OLD is a history, so leave out --history");
    return perf::compare_with_history(flags.old_path, after, options, flags.baseline, flags.only);
  }
  if (!flags.baseline.empty()) {
    throw InvalidInput("--baseline picks a run of a history, but OLD is not a folder");
  }
  const perf::Run before = read_results(flags.old_path, flags);
  perf::Comparison comparison =
      perf::compare(perf::selected(before, flags.only), perf::selected(after, flags.only), options,
                    accepted_changes(flags));
  if (perf::is_same_measurement(before, after) && comparison.exit_code() != 1) {
    throw InvalidInput("OLD and NEW are the same measurement, which shows nothing");
  }
  return comparison;
}

perf::Comparison compare_programs(const PerfFlags& flags) {
  const double seconds = parse_real("--seconds", flags.seconds);
  if (!(seconds > 0 && seconds <= 1e7)) {
    throw InvalidInput("--seconds is above 0 and up to 1e7, not " + flags.seconds);
  }
  const auto deadline = std::chrono::steady_clock::now() +
                        std::chrono::milliseconds(static_cast<int64_t>(1000 * seconds));
  return perf::compare_in_pairs(
      perf::benchmark_command(flags.old_path, deadline),
      perf::benchmark_command(flags.new_path, deadline),
      {gate_options(flags), accepted_changes(flags), flags.commit, std::random_device()()});
}

int run_gate(perf::Comparison (*compare)(const PerfFlags&), const PerfFlags& flags) {
  claim(flags.markdown, perf::markdown_mark, flags);
  const perf::Comparison comparison = compare(flags);
  if (flags.markdown != "-") fmt::print("{}", perf::render_text(comparison));
  if (!flags.markdown.empty()) write_output(flags.markdown, perf::render_markdown(comparison));
  return comparison.exit_code();
}

void write_dashboard(const PerfFlags& flags) {
  claim(flags.page, perf::dashboard_mark, flags);
  const perf::Dashboard dashboard =
      perf::render_dashboard(flags.history, {gate_options(flags), flags.chart_library});
  for (const std::string& reason : dashboard.unreadable) {
    fmt::print(stderr, "warning: left out {}\n", reason);
  }
  write_output(flags.page, dashboard.html);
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

void add_verdict_flags(CLI::App& command, PerfFlags& flags) {
  add_gate_flags(command, flags);
  add_text_option(command, "--markdown", "FILE", flags.markdown,
                  "Write Markdown for a pull request; - prints it");
  add_text_option(command, "--history", "FOLDER", flags.accepted_in,
                  "The history whose accepted.txt lists the changes that are meant");
  add_text_option(command, "--commit", "TEXT", flags.commit,
                  "The revision of NEW, as accepted.txt names it");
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

  CLI::App& ab =
      *perf.add_subcommand("ab", "Run two programs in turn; exit with 1 if NEW is worse");
  ab.add_option("OLD", flags->old_path, "A shell command that runs Google Benchmark")->required();
  ab.add_option("NEW", flags->new_path, "The same for the new code")->required();
  add_verdict_flags(ab, *flags);
  add_text_option(ab, "--seconds", "SECONDS", flags->seconds, "Stop after this long");
  ab.callback([flags, &exit_code] { exit_code = run_gate(compare_programs, *flags); });

  CLI::App& compare = *perf.add_subcommand("compare", "Read results; exit with 1 if NEW is worse");
  compare.add_option("OLD", flags->old_path, "Google Benchmark JSON, or a history")->required();
  compare.add_option("NEW", flags->new_path, "Google Benchmark JSON")->required();
  add_verdict_flags(compare, *flags);
  add_text_option(compare, "--baseline", "COMMIT", flags->baseline,
                  "Use only this commit's runs of the history");
  add_text_option(compare, "--only", "PATTERN", flags->only, "Judge only these benchmarks");
  add_text_option(compare, "--hardware", "NAME", flags->hardware, hardware_help);
  compare.callback([flags, &exit_code] { exit_code = run_gate(compare_runs, *flags); });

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
    claim(flags->exported, perf::export_mark, *flags);
    write_output(flags->exported, perf::export_medians(flags->new_path));
  });

  for (CLI::App* command : {&ab, &compare, &dashboard, &medians}) {
    command->add_flag("--force", flags->force, "Replace a file that is no earlier output");
  }
}

}  // namespace seamcheck::cli
