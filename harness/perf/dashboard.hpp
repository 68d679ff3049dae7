// One static page that shows a history, and needs no network.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "harness/perf/gate.hpp"

namespace seamcheck::perf {

inline constexpr const char* dashboard_mark =
    "<!DOCTYPE html>*<title>Seamcheck performance</title>";

struct DashboardOptions {
  GateOptions gate;
  std::filesystem::path chart_library;  // Chart.js 3 or 4; empty for the copy found at build time
};

struct Dashboard {
  std::string html;
  int runs = 0;
  std::vector<std::string> unreadable;  // why each damaged run was left out; the page says so too
};

// Throws InvalidInput if no run can be read, or if there is no chart library.
Dashboard render_dashboard(const std::filesystem::path& history,
                           const DashboardOptions& options = {});

}  // namespace seamcheck::perf
