// run, list, check and shrink.
#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <utility>

#include "cases/fill.hpp"
#include "cases/matrix.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "harness/cli/commands.hpp"
#include "harness/cli/monitor.hpp"
#include "harness/faults/faults.hpp"
#include "harness/files/case_file.hpp"
#include "harness/judge/judge.hpp"
#include "harness/judge/known.hpp"
#include "harness/judge/shrink.hpp"
#include "harness/judge/support.hpp"
#include "harness/report/report.hpp"

namespace seamcheck::cli {
namespace {

Selection selection_of(const SelectionFlags& flags) {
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
  return selection;
}

// Only here is the catalogue at hand, to suggest a fault's name.
ExecutorFactory open_named_backend(const BackendOptions& options) {
  constexpr std::string_view kFault = "fault:";
  if (options.backend.starts_with(kFault)) known_fault(options.backend.substr(kFault.size()));
  return open_backend(options);
}

// Opens `backend` if the matrix must be fitted to it.
std::vector<Case> selected_cases(const ListFlags& flags, ExecutorFactory& backend) {
  const Selection selection = selection_of(flags.selection);
  const Pattern required(flags.required);
  const bool fits = !flags.no_fit && selection.descriptors.empty() && !flags.backend.is_built_in();
  if (fits && !backend) backend = open_named_backend(flags.backend);
  const auto select = [&](const Selection& wanted) {
    return fits ? select_fitted(wanted, *backend(1), flags.required) : select_cases(wanted);
  };
  std::vector<Case> cases = select(selection);
  if (cases.empty()) {
    throw InvalidInput(fmt::format(
        "{}the selection holds no case{}",
        selection.shards > 1 ? fmt::format("part {} of ", flags.selection.shard) : "",
        fits ? ", once the matrix is fitted to the backend; --no-fit shows what it declines" : ""));
  }
  // A pattern that matches nothing is a slip, though one part of a selection may well lack a match.
  const auto matches = [&](const Case& c) { return required.matches(c); };
  Selection whole = selection;
  whole.shard = whole.shards = 1;
  if (std::ranges::any_of(cases, matches) ||
      (selection.shards > 1 && std::ranges::any_of(select(whole), matches))) {
    return cases;
  }
  throw InvalidInput(fmt::format("--require '{}' matches no selected case", flags.required));
}

std::string repeat_command(const BackendOptions& options) {
  std::string command = "seamcheck run";
  if (!options.backend.empty()) command += " --backend " + shell_word(options.backend);
  if (options.transport != "threads") command += " --transport " + shell_word(options.transport);
  if (options.timeout_seconds) command += fmt::format(" --timeout {:g}", *options.timeout_seconds);
  return command;
}

// A file that is to be written need not exist yet.
std::string known_to_read(const KnownFlags& flags) {
  return flags.update && !std::filesystem::exists(flags.path) ? "" : flags.path;
}

int conclude(Report report, const KnownFlags& known, const ReportFlags& reports) {
  if (known.update) update_known_failures(known.path, report);
  return publish(report, reports);
}

// Only known failures have a use for those that --where leaves out.
std::vector<Case> unselected_cases(RunFlags flags, ExecutorFactory& backend) {
  if (flags.known.path.empty() || flags.selection.where.empty()) return {};
  const Pattern where(std::exchange(flags.selection.where, ""));
  std::vector<Case> cases = selected_cases(flags, backend);
  std::erase_if(cases, [&](const Case& c) { return where.matches(c); });
  return cases;
}

}  // namespace

int run_command(const RunFlags& flags) {
  claim_reports(flags.reports);
  ExecutorFactory backend;
  const std::vector<Case> cases = selected_cases(flags, backend);
  if (!backend) backend = open_named_backend(flags.backend);
  BackendOptions shown = flags.backend;
  if (!flags.shown_backend.empty()) shown.backend = flags.shown_backend;
  std::optional<Monitor> monitor(std::in_place, flags.reports);
  Report report =
      run_cases(cases, backend,
                {.jobs = flags.backend.transport == "threads" ? flags.jobs : 1,
                 .stop_at_first_failure = flags.fail_fast,
                 .explain = !flags.no_shrink && !flags.known.update,
                 .required = flags.required,
                 .command = repeat_command(shown),
                 .started =
                     [&](const BackendInfo& info) {
                       monitor->start(info);
                       fmt::print("Judging {} case{} on the {} backend: {}\n\n", cases.size(),
                                  cases.size() == 1 ? "" : "s", info.name, info.device);
                       std::fflush(stdout);
                     },
                 .progress = monitor->progress(),
                 .known = known_to_read(flags.known),
                 .is_whole = flags.selection.shard.empty() && flags.selection.cases.empty(),
                 .unselected = unselected_cases(flags, backend)});
  monitor.reset();
  return conclude(std::move(report), flags.known, flags.reports);
}

int list_command(const ListFlags& flags) {
  ExecutorFactory backend;
  for (const Case& c : selected_cases(flags, backend)) fmt::print("{}\n", describe(c));
  return 0;
}

int check_command(const CheckFlags& flags) {
  claim_reports(flags.reports);
  std::optional<Monitor> monitor(std::in_place, flags.reports);
  Report report = check_files(
      {flags.paths.begin(), flags.paths.end()},
      {.sample = flags.sample,
       .known = known_to_read(flags.known),
       .progress = monitor->progress(),
       .provisional = [&](const Verdict& sampled) { monitor->hold_provisional(sampled); }});
  monitor.reset();
  return conclude(std::move(report), flags.known, flags.reports);
}

int shrink_command(const ShrinkFlags& flags) {
  const Case given = parse_case(flags.descriptor);
  if (!flags.force && std::filesystem::exists(flags.output)) {
    throw InvalidInput(fmt::format("{} exists; --force replaces it", flags.output));
  }
  const std::unique_ptr<Executor> executor = open_named_backend(flags.backend)(usable_cores());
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
    const CallResult call = runner.call_backend(smallest, make_inputs(smallest));
    const bool has_outputs = call.outcome.kind == Outcome::Kind::ok;
    files::write_case(flags.output, smallest, has_outputs ? &call.observation : nullptr);
    fmt::print("Wrote {}\n", flags.output);
  }
  return 1;
}

}  // namespace seamcheck::cli
