#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cases/case.hpp"
#include "core/executor.hpp"
#include "harness/judge/measure.hpp"
#include "harness/judge/staging.hpp"
#include "harness/judge/verdict.hpp"

namespace seamcheck {

// One call of a backend. `observation` has outputs only if the outcome is `ok`.
struct CallResult {
  Outcome outcome;
  Observation observation;
  std::vector<Finding> findings;  // On guard bands and changed inputs.
};

// Puts cases to one executor. It keeps the latest inputs and reference result, for the next case
// that differs in layout alone.
class CaseRunner {
 public:
  explicit CaseRunner(Executor& executor) : executor_(executor) {}

  // Runs the case with all its checks. Throws InvalidInput if it needs too much memory.
  Verdict judge(const Case& c, bool diagnose = false);

  // The packed inputs of the case that was last run.
  const TensorMap& inputs() const { return inputs_; }

  // Calls the backend once, on these packed inputs.
  CallResult call_backend(const Case& c, const TensorMap& packed);

 private:
  CallResult call_backend(const Case& c, const judge::Geometry& geometry, const TensorMap& packed,
                          judge::Prefill prefill = judge::Prefill::nan);
  const reference::Results& results_for(const Case& c, const judge::Geometry& geometry,
                                        const Observation& observation);
  std::vector<judge::OutputErrors> measure(const Case& c, const judge::Geometry& geometry,
                                           const Observation& observation,
                                           const judge::RowFilter& filter = {});
  void judge_into(Verdict& verdict, const Case& c, bool diagnose);
  void blame_padding(Verdict& verdict, const Case& c, const judge::Geometry& geometry,
                     bool diagnose);
  void probe_independence(Verdict& verdict, const Case& c, const judge::Geometry& geometry,
                          const Observation& first);
  void probe_repeat(Verdict& verdict, const Case& c, const judge::Geometry& geometry,
                    const Observation& first);
  void probe_split(Verdict& verdict, const Case& c, const judge::Geometry& geometry,
                   const Observation& first, bool diagnose);
  bool call_decoy(Verdict& verdict, const Case& decoy);
  void probe_history(Verdict& verdict, const Case& c, const judge::Geometry& geometry);

  Executor& executor_;
  std::string key_;
  TensorMap inputs_;
  std::optional<reference::Results> results_;
  TensorMap results_fed_by_;  // The backend's outputs that `results_` rests on.
};

// Gives a verdict its status and reason from an outcome that is not `ok`.
void record_outcome(Verdict& verdict, const Outcome& outcome, bool expect_refusal);

}  // namespace seamcheck
