#pragma once

#include <string>
#include <string_view>

#include "harness/judge/verdict.hpp"

namespace seamcheck {

struct ReportFlags {
  std::string json;
  std::string junit;
  std::string html;
  bool force = false;
};

// Call these before the work. They remove the output of an earlier run, so that it cannot be taken
// for this one's, and refuse to replace any other file unless forced. An output of the same kind
// starts as the glob `mark` says, once its lines are joined without their indents.
void claim_output(const std::string& path, std::string_view mark, bool force);
void claim_reports(const ReportFlags& flags);

// Both write the report's files and return the exit code. `publish` prints it first.
int write_reports(const Report& report, const ReportFlags& flags);
int publish(const Report& report, const ReportFlags& flags);

}  // namespace seamcheck
