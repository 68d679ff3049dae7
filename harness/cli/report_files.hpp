#pragma once

#include <string>

#include "harness/judge/verdict.hpp"

namespace seamcheck::cli {

struct ReportFlags {
  std::string json;
  std::string junit;
  std::string html;
};

// Call it before the work, so that a slip such as `check --json *.h5` costs no run and no dump.
void check_report_paths(const ReportFlags& flags);

// Prints the report, writes its files and returns the exit code.
int publish(const Report& report, const ReportFlags& flags);

}  // namespace seamcheck::cli
