// run, list, check and shrink.
#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <set>

#include "seamcheck/cases/fill.hpp"
#include "seamcheck/cases/matrix.hpp"
#include "seamcheck/core/error.hpp"
#include "seamcheck/core/files.hpp"
#include "seamcheck/core/text.hpp"
#include "seamcheck/golden/case_file.hpp"
#include "seamcheck/harness/cli/commands.hpp"
#include "seamcheck/harness/cli/progress_bar.hpp"
#include "seamcheck/harness/judge/judge.hpp"
#include "seamcheck/harness/judge/shrink.hpp"
#include "seamcheck/harness/report/report.hpp"

namespace seamcheck::cli {
namespace {

std::vector<Case> selected_cases(const SelectionFlags& flags) {
  Selection selection{.ops = flags.ops,
                      .tier = parse_tier(flags.tier),
                      .descriptors = flags.cases,
                      .where = flags.where,
                      .seed = static_cast<uint64_t>(flags.seed)};
  if (!flags.shard.empty()) {
    const std::vector<std::string> parts = split(flags.shard, "/");
    if (parts.size() != 2) throw InvalidInput("--shard takes I/N, such as 0/4");
    const auto count = [](const std::string& text) {
      return static_cast<int>(std::clamp<int64_t>(parse_integer("--shard", text), -1, 1 << 30));
    };
    selection.shard = count(parts[0]);
    selection.shards = count(parts[1]);
  }
  std::vector<Case> cases = select_cases(selection);
  if (cases.empty()) throw InvalidInput("the selection holds no case");
  return cases;
}

std::string repeat_command(const BackendOptions& options) {
  std::string command = "seamcheck run";
  if (!options.backend.empty()) command += " --backend " + shell_word(options.backend);
  if (options.transport != "threads") command += " --transport " + shell_word(options.transport);
  return command;
}

bool is_hdf5(const std::string& path) {
  constexpr std::string_view kSignature = "\x89HDF";
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  std::string start(kSignature.size(), ' ');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == kSignature || path.ends_with(".h5") || path.ends_with(".mat");
}

// Before the work, so that a slip such as `check --json *.h5` costs no run and no dump.
void check_report_paths(const ReportFlags& flags) {
  std::set<std::string> seen;
  for (const std::string& path : {flags.json, flags.junit, flags.html}) {
    std::error_code ignored;
    if (path == "-" || std::filesystem::is_directory(path, ignored)) {
      throw InvalidInput(fmt::format("a report needs the name of a file, not '{}'", path));
    }
    if (is_hdf5(path)) {
      throw InvalidInput(fmt::format("the report would replace the case file {}", path));
    }
    if (!path.empty() && !seen.insert(path).second) {
      throw InvalidInput(fmt::format("two reports would both be written to {}", path));
    }
  }
}

int finish(const Report& report, const ReportFlags& flags) {
  fmt::print("{}", render_text(report));
  std::fflush(stdout);
  int exit_code = report.summary().exit_code();
  using Render = std::string (*)(const Report&);
  for (const auto& [path, render] : {std::pair<std::string, Render>{flags.json, render_json},
                                     {flags.junit, render_junit},
                                     {flags.html, render_html}}) {
    try {
      if (!path.empty()) write_file_atomically(path, render(report));
    } catch (const InvalidInput& error) {
      fmt::print(stderr, "seamcheck: {}\n", error.what());
      if (exit_code == 0) exit_code = 2;
    }
  }
  return exit_code;
}

}  // namespace

int run_command(const RunFlags& flags) {
  const std::vector<Case> cases = selected_cases(flags.selection);
  const Pattern required(flags.required);
  if (std::ranges::none_of(cases, [&](const Case& c) { return required.matches(c); })) {
    throw InvalidInput(fmt::format("--require '{}' matches no selected case", flags.required));
  }
  check_report_paths(flags.reports);
  const ExecutorFactory backend = open_backend(flags.backend);
  const Report report =
      run_cases(cases, backend,
                {.jobs = flags.backend.transport == "threads" ? flags.jobs : 1,
                 .stop_at_first_failure = flags.fail_fast,
                 .explain = !flags.no_shrink,
                 .required = flags.required,
                 .command = repeat_command(flags.backend),
                 .started =
                     [&](const BackendInfo& info) {
                       fmt::print("Judging {} case{} on the {} backend: {}\n\n", cases.size(),
                                  cases.size() == 1 ? "" : "s", info.name, info.device);
                       std::fflush(stdout);
                     },
                 .progress = progress_bar()});
  const int exit_code = finish(report, flags.reports);
  if (report.summary().unsupported == std::ssize(cases)) {
    fmt::print(stderr, "seamcheck: nothing was judged: the backend supports no selected case\n");
  }
  return exit_code;
}

int list_command(const SelectionFlags& flags) {
  for (const Case& c : selected_cases(flags)) fmt::print("{}\n", describe(c));
  return 0;
}

int check_command(const CheckFlags& flags) {
  check_report_paths(flags.reports);
  return finish(check_files({flags.paths.begin(), flags.paths.end()},
                            {.sample = flags.sample, .progress = progress_bar()}),
                flags.reports);
}

int shrink_command(const ShrinkFlags& flags) {
  const Case given = parse_case(flags.descriptor);
  if (!flags.force && std::filesystem::exists(flags.output)) {
    throw InvalidInput(fmt::format("{} exists; --force replaces it", flags.output));
  }
  const std::unique_ptr<Executor> executor = open_backend(flags.backend)(usable_cores());
  CaseRunner runner(*executor);
  const Verdict first = runner.judge(given);
  if (first.status == Status::unsupported)
    throw InvalidInput("the case is unsupported: " + first.reason);
  if (!first.failed()) {
    fmt::print("The case passes on {}, so there is nothing to shrink.\n", executor->info().name);
    return 0;
  }
  const Case smallest = shrink(given, first, runner, flags.seconds);
  Verdict verdict = explain_shrunk(smallest, runner);
  verdict.command = repeat_command(flags.backend) + " --case " + shell_word(verdict.name);
  fmt::print("{}", render_failure(verdict));
  if (!flags.output.empty()) {
    if (smallest.expect_refusal) throw InvalidInput("an invalid case cannot be written to a file");
    const Attempt attempt = runner.attempt(smallest, make_inputs(smallest));
    const bool has_outputs = attempt.outcome.kind == Outcome::Kind::ok;
    golden::write_case(flags.output, smallest, has_outputs ? &attempt.observation : nullptr);
    fmt::print("Wrote {}\n", flags.output);
  }
  return 1;
}

}  // namespace seamcheck::cli
