#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <new>

#include "core/crash_note.hpp"
#include "core/error.hpp"
#include "harness/files/case_file.hpp"
#include "harness/judge/assess.hpp"
#include "harness/judge/axis_order.hpp"
#include "harness/judge/diagnose.hpp"
#include "harness/judge/judge.hpp"
#include "harness/judge/stopwatch.hpp"

namespace seamcheck {
namespace {

Verdict check_dump(const files::Dump& dump, const CheckOptions& options) {
  const CrashNote note(dump.name);
  try {
    const files::CaseFile file = files::read_dump(dump);
    Verdict verdict = check_observation(file.observation, options);
    verdict.warnings.insert(verdict.warnings.end(), file.notes.begin(), file.notes.end());
    return verdict;
  } catch (const InvalidInput& error) {
    return {.status = Status::refused, .reason = error.what()};
  } catch (const std::bad_alloc&) {
    return {.status = Status::refused, .reason = "out of memory; --sample N needs far less"};
  }
}

}  // namespace

Verdict check_observation(const Observation& observation, const CheckOptions& options) {
  const Problem& problem = observation.problem;
  validate(problem);
  const judge::Geometry geometry(problem);
  Verdict verdict = judge::blank_verdict(problem);
  std::optional<reference::Sample> sample;
  if (options.sample > 0) {
    sample =
        judge::sample_rows(problem, geometry, options.sample, std::numeric_limits<int64_t>::max());
  }
  const reference::Results results = judge::evaluate(observation, sample);
  for (const auto& [name, expected] : results) {
    if (sample && expected.rows) verdict.sampled_rows = std::ssize(sample->rows);
  }
  const std::vector<judge::OutputErrors> errors = judge::measure(observation, geometry, results);
  judge::assess(observation, geometry, errors, verdict);
  if (!verdict.failed() &&
      std::ranges::all_of(errors, [](const auto& output) { return output.judged_rows == 0; })) {
    throw InvalidInput("there is nothing to judge: no output has a real row; check the lengths");
  }
  for (const TensorSpec* spec : problem.outputs()) {
    if (!spec->feeds_reference || observation.outputs.contains(spec->name)) continue;
    verdict.warnings.push_back(fmt::format(
        "without {0}, the reference's own were used, and near ties may differ; save {0} too",
        spec->name));
  }
  if (!verdict.failed()) return verdict;
  verdict.diagnosis = judge::diagnose(observation, geometry, results, errors);
  if (verdict.diagnosis.cause.empty() && !sample) {
    judge::diagnose_axis_order({observation, geometry, results, errors}, verdict.diagnosis);
  }
  return verdict;
}

Report check_files(const std::vector<std::filesystem::path>& paths, const CheckOptions& options) {
  const std::vector<files::Dump> dumps = files::find_dumps(paths);
  Report report;
  for (const files::Dump& dump : dumps) {
    const judge::Stopwatch stopwatch;
    Verdict& verdict = report.verdicts.emplace_back(check_dump(dump, options));
    verdict.name = dump.name;
    verdict.command = "seamcheck check";
    for (const auto& file : dump.files) verdict.command += " " + shell_word(file.string());
    if (options.sample > 0) verdict.command += fmt::format(" --sample {}", options.sample);
    report.seconds += verdict.seconds = stopwatch.seconds();
    if (options.progress) options.progress(verdict, report.verdicts.size(), dumps.size());
  }
  return report;
}

}  // namespace seamcheck
