#include <fmt/core.h>

#include <algorithm>
#include <new>

#include "cases/fill.hpp"
#include "core/crash_note.hpp"
#include "core/error.hpp"
#include "harness/files/case_file.hpp"
#include "harness/judge/assess.hpp"
#include "harness/judge/axis_order.hpp"
#include "harness/judge/diagnose.hpp"
#include "harness/judge/evidence.hpp"
#include "harness/judge/judge.hpp"
#include "harness/judge/known.hpp"
#include "harness/judge/sample.hpp"
#include "harness/judge/stopwatch.hpp"

namespace seamcheck {
namespace {

// Each query meets each key or block, so the whole may take an hour where a sample takes seconds.
bool takes_long(const Problem& problem) {
  constexpr double kManyPairs = 0x1p26;
  double pairs = 0;
  for (int64_t i = 0; i < problem.layout.sequences(); ++i) {
    pairs += static_cast<double>(problem.layout.lengths[i]) *
             static_cast<double>(problem.keys().lengths[i]);
  }
  return pairs > kManyPairs && std::ranges::any_of(problem.inputs(), [](const TensorSpec* spec) {
           return spec->axis == Axis::key || spec->axis == Axis::block;
         });
}

Verdict named(Verdict verdict, const files::Dump& dump, int64_t sample) {
  verdict.name = dump.name;
  verdict.command = "seamcheck check";
  for (const auto& file : dump.files) verdict.command += " " + shell_word(file.string());
  if (sample > 0) verdict.command += fmt::format(" --sample {}", sample);
  return verdict;
}

Verdict check_dump(const files::Dump& dump, const CheckOptions& options, KnownFailures& known) {
  const CrashNote note(dump.name);
  try {
    const files::CaseFile file = files::read_dump(dump);
    if (!file.padding_is_stated) judge::refuse_local_offsets(file.observation);
    const Case c{.problem = file.observation.problem,
                 .data = fill_names(file.observation.problem.op)[0]};
    if (options.provisional && options.sample == 0 && takes_long(c.problem)) {
      constexpr int64_t kFirstRows = 64;
      options.provisional(
          named(check_observation(file.observation, {.sample = kFirstRows}), dump, kFirstRows));
    }
    Verdict verdict = check_observation(file.observation, options);
    verdict.warnings.insert(verdict.warnings.end(), file.notes.begin(), file.notes.end());
    verdict.descriptor = describe(c);
    known.review(c, verdict);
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
  const bool sample = options.sample > 0;
  const reference::Results results =
      sample ? judge::evaluate_sample(observation, geometry, {.others = options.sample})
             : judge::evaluate(observation);
  verdict.sampled_rows = judge::sampled_rows(results);
  const std::vector<judge::OutputErrors> errors = judge::measure(observation, geometry, results);
  judge::assess(observation, geometry, errors, verdict);
  if (!verdict.failed()) judge::require_evidence({observation, geometry, results, errors});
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
  KnownFailures known(options.known);
  Report report;
  const std::vector<files::Dump> dumps = files::find_dumps(paths, report.passed_over);
  for (const files::Dump& dump : dumps) {
    const judge::Stopwatch stopwatch;
    Verdict& verdict =
        report.verdicts.emplace_back(named(check_dump(dump, options, known), dump, options.sample));
    report.seconds += verdict.seconds = stopwatch.seconds();
    if (options.progress) options.progress(verdict, report.verdicts.size(), dumps.size());
  }
  report.stale_known = known.stale_lines();
  return report;
}

}  // namespace seamcheck
