// Writes the data that dashboard/*.js draws: a column for each quantity, to keep the page small.
#include "harness/perf/dashboard.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <future>

#include "core/error.hpp"
#include "core/files.hpp"
#include "dashboard_assets.hpp"
#include "harness/perf/history.hpp"
#include "harness/perf/run_file.hpp"
#include "harness/perf/timeline.hpp"
#include "harness/report/page/page.hpp"

namespace seamcheck::perf {
namespace {

using page::json_array;
using page::json_number;
using page::json_object;
using page::json_string;

constexpr std::size_t files_read_at_once = 8;

template <typename Number>
std::string json_numbers(const std::map<std::string, Number>& numbers) {
  page::JsonMembers members;
  for (const auto& [key, value] : numbers) members.emplace_back(key, json_number(value));
  return json_object(members);
}

std::string run_json(const Run& run) {
  page::JsonMembers members = {{"date", json_string(run.date)},
                               {"commit", json_string(run.commit)},
                               {"driver", json_string(run.context_value("driver"))}};
  if (run.conformance) {
    members.emplace_back("conformance",
                         json_object({{"backend", json_string(run.conformance->backend)},
                                      {"counts", json_numbers(run.conformance->counts)},
                                      {"worst", json_numbers(run.conformance->worst_ratio)}}));
  }
  return json_object(members);
}

// Empty if no point has the quantity.
std::string column(const std::vector<Point>& points, float Point::*quantity, int digits) {
  const auto is_known = [=](const Point& point) { return !std::isnan(point.*quantity); };
  if (std::none_of(points.begin(), points.end(), is_known)) return "[]";
  return json_array(points, [=](const Point& p) { return json_number(p.*quantity, digits); });
}

std::string series_json(const std::pair<const std::string, Series>& entry) {
  const Series& series = entry.second;
  const NameParts parts = parse_name(entry.first);
  const auto step_json = [](const Step& step) {
    return fmt::format("[{},{}]", step.from, step.to);
  };
  return json_object({
      {"name", json_string(entry.first)},
      {"op", json_string(parts.op)},
      {"peer", json_string(parts.peer)},
      {"work", json_string(parts.work)},
      {"curve", json_string(parts.curve)},
      {"length", json_number(parts.length)},
      {"runs", json_array(series.points, [](const Point& p) { return json_number(p.run); })},
      {"low", column(series.points, &Point::low, 4)},
      {"median", column(series.points, &Point::median, 4)},
      {"high", column(series.points, &Point::high, 4)},
      {"ceiling", column(series.points, &Point::ceiling_share, 3)},
      {"errorRatio", column(series.points, &Point::error_over_limit, 3)},
      {"steps", json_array(series.steps, step_json)},
      {"counters", json_numbers(series.latest.counters)},
      {"error", json_string(series.latest.error)},
      {"vanished", series.vanished ? "true" : "false"},
  });
}

std::string machine_json(const std::pair<const std::string, Timeline>& entry) {
  return json_object({{"hardware", json_string(entry.first)},
                      {"runs", json_array(entry.second.runs(), run_json)},
                      {"series", json_array(entry.second.series(), series_json)}});
}

std::string chart_library(const std::filesystem::path& path) {
  if (path.empty()) {
    if (assets::chart_js.empty()) {
      throw InvalidInput(
          "the dashboard needs Chart.js, which this build did not find. Install libjs-chart.js "
          "(Debian, Ubuntu) and build again, or pass --chart-library with the chart.umd.js of "
          "npm's chart.js package");
    }
    return std::string(assets::chart_js);
  }
  std::string script = read_file(path);
  if (script.find("Chart") == std::string::npos) {
    throw InvalidInput(fmt::format("{}: this is not Chart.js", path.string()));
  }
  return script;
}

}  // namespace

Dashboard render_dashboard(const std::filesystem::path& history, const DashboardOptions& options) {
  const std::string charts = chart_library(options.chart_library);
  Dashboard dashboard;
  std::map<std::string, Timeline> machines;
  std::vector<std::string> unreadable_names;  // a published page should show no local path
  const std::vector<std::filesystem::path> files = run_files(history);
  std::vector<std::future<Run>> reads;  // parsing is most of the work, so it runs ahead
  for (std::size_t i = 0; i < files.size(); ++i) {
    while (reads.size() < std::min(i + files_read_at_once, files.size())) {
      reads.push_back(std::async(read_run_file, files[reads.size()]));
    }
    try {
      Run run = reads[i].get();
      Timeline& timeline = machines.try_emplace(run.hardware, options.gate).first->second;
      timeline.add(std::move(run));
      ++dashboard.runs;
    } catch (const InvalidInput& error) {
      dashboard.unreadable.emplace_back(error.what());
      unreadable_names.push_back(files[i].filename().string());
    }
  }
  if (machines.empty()) {
    throw InvalidInput(dashboard.unreadable.empty()
                           ? history.string() + " holds no run. `seamcheck perf add` stores one"
                           : dashboard.unreadable.front());
  }
  const std::string data = json_object({{"threshold", json_number(options.gate.threshold)},
                                        {"unreadable", json_array(unreadable_names, json_string)},
                                        {"machines", json_array(machines, machine_json)}});
  dashboard.html =
      page::render({.title = "Seamcheck performance",
                    .body = assets::body_html,
                    .data = data,
                    .scripts = {charts, assets::model_js, assets::charts_js, assets::main_js}});
  return dashboard;
}

}  // namespace seamcheck::perf
