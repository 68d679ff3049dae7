// Gives a failure its cause, its smallest case, and a command that is known to fail again.
#pragma once

#include <functional>
#include <string>

#include "harness/judge/case_runner.hpp"

namespace seamcheck {

struct Explainer {
  CaseRunner& runner;
  std::function<Verdict(const Case&)> judge_alone;  // In a process that has run nothing else.
  std::function<std::string(const std::string& descriptor)> command_for;

  void explain(const Case& c, Verdict& verdict) const;

 private:
  void blame_history(const Case& c, Verdict& verdict) const;
};

}  // namespace seamcheck
