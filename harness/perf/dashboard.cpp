// Writes the data that dashboard/*.js draws: a column for each quantity, to keep the page small.
#include "harness/perf/dashboard.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <future>
#include <set>

#include "core/error.hpp"
#include "core/files.hpp"
#include "dashboard_assets.hpp"
#include "harness/perf/history.hpp"
#include "harness/perf/run_file.hpp"
#include "harness/report/page/page.hpp"

namespace seamcheck::perf {
namespace {

using page::Json;
using page::json_array;
using page::rounded;

constexpr std::size_t files_read_at_once = 8;

Json run_json(const Run& run) {
  Json members = {
      {"date", run.date}, {"commit", run.commit}, {"driver", run.context_value("driver")}};
  if (run.conformance) {
    members["conformance"] = Json{{"backend", run.conformance->backend},
                                  {"counts", run.conformance->counts},
                                  {"worst", run.conformance->worst_ratio}};
  }
  return members;
}

// Empty if no point has the quantity.
template <typename Quantity>
Json column(const Series& series, const Quantity& quantity, int digits) {
  const auto value = [&](const Point& point) { return std::invoke(quantity, point); };
  if (std::ranges::all_of(series.points, [&](const Point& p) { return std::isnan(value(p)); })) {
    return Json::array();
  }
  return json_array(series.points, [&](const Point& p) { return rounded(value(p), digits); });
}

Json time_column(const Series& series, double Spread::*part) {
  return column(
      series, [=](const Point& p) -> double { return p.time ? *p.time.*part : NAN; }, 4);
}

Json series_json(const Series& series, const Change& change) {
  const NameParts parts = parse_name(change.name);
  return {{"name", change.name},
          {"op", parts.op},
          {"peer", parts.peer},
          {"work", parts.work},
          {"curve", parts.curve},
          {"length", parts.length},
          {"runs", json_array(series.points, [](const Point& p) { return p.run; })},
          {"low", time_column(series, &Spread::low)},
          {"median", time_column(series, &Spread::median)},
          {"high", time_column(series, &Spread::high)},
          {"ceiling", column(series, &Point::ceiling_share, 3)},
          {"errorRatio", column(series, &Point::error_over_limit, 3)},
          {"steps", change.steps},
          {"outcome", to_string(change.outcome)},
          {"level", change.before ? rounded(change.before->median, 4) : NAN},
          {"counters", series.latest.counters},
          {"error", series.latest.error},
          {"vanished", series.vanished()}};
}

Json machine_json(const Timeline& timeline, const GateOptions& options) {
  std::set<int> latest_runs;  // one for each suite
  for (const auto& [name, series] : timeline.series()) latest_runs.insert(series.due);
  Json all_series = Json::array();
  for (const int run : latest_runs) {
    for (const Change& change : judge(timeline, run, options).changes) {
      all_series.push_back(series_json(timeline.series().at(change.name), change));
    }
  }
  return {{"hardware", timeline.runs().front().hardware},
          {"runs", json_array(timeline.runs(), run_json)},
          {"series", all_series}};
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
  const std::vector<Acceptance> accepted = read_accepted(history);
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
      Timeline& timeline = machines.try_emplace(run.hardware, accepted).first->second;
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
  const Json data = {{"threshold", options.gate.threshold},
                     {"unreadable", unreadable_names},
                     {"machines", json_array(machines, [&](const auto& machine) {
                        return machine_json(machine.second, options.gate);
                      })}};
  dashboard.html =
      page::render({.title = "Seamcheck performance",
                    .body = assets::body_html,
                    .data = data,
                    .scripts = {charts, assets::model_js, assets::charts_js, assets::main_js}});
  return dashboard;
}

}  // namespace seamcheck::perf
