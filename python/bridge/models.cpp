#include "python/bridge/models.hpp"

#include <cmath>
#include <filesystem>

#include "cases/packs.hpp"
#include "harness/judge/known.hpp"
#include "harness/report/report.hpp"
#include "harness/report/report_files.hpp"

namespace seamcheck::python {
namespace {

using Json = nlohmann::json;

ReportFlags report_flags(const Json& files) {
  return {files.at("json"), files.at("junit"), files.at("html"), files.at("force")};
}

// A file that is to be written need not exist yet.
KnownFailures known_failures(const Json& files) {
  const std::string path = files.at("known");
  return KnownFailures(files.at("update_known") && !std::filesystem::exists(path) ? "" : path);
}

std::vector<HeatMap::Span> spans_from(const Json& spans) {
  std::vector<HeatMap::Span> all;
  for (const Json& span : spans) all.push_back({span.at(0), span.at(1), span.at(2)});
  return all;
}

// A negative cell was not judged.
HeatMap heat_map_from(const Json& json) {
  HeatMap map{.tensor = json.at("tensor"),
              .rows = json.at("rows"),
              .rows_per_column = json.at("rows_per_column"),
              .cells = json.at("cells"),
              .line_names = json.at("modules"),
              .sequences = spans_from(json.at("sequences")),
              .ranks = spans_from(json.at("ranks"))};
  map.heads = map.lines = std::ssize(map.line_names);
  map.columns = std::ssize(map.cells) / map.lines;
  for (float& cell : map.cells) cell = cell < 0 ? std::nanf("") : cell;
  return map;
}

Finding finding_from(const Json& json) {
  return {.check = json.at("is_leak") ? Check::isolation : Check::value,
          .tensor = json.at("tensor"),
          .message = json.at("message"),
          .site = Site{.sequence = json.at("sequence"),
                       .position = json.at("position"),
                       .rank = json.at("rank"),
                       .got = json.at("error"),
                       .limit = json.at("limit")}};
}

Verdict verdict_from(const Json& json) {
  const std::map<std::string, Status> statuses = {{"pass", Status::pass},
                                                  {"fail", Status::fail},
                                                  {"unsupported", Status::unsupported},
                                                  {"error", Status::error}};
  Verdict verdict{.name = json.at("name"),
                  .command = json.at("command"),
                  .descriptor = json.at("name"),
                  .op = kModelOp,
                  .format = json.at("way"),
                  .dtype = json.at("dtype"),
                  .cp = json.at("cp"),
                  .status = statuses.at(json.at("status")),
                  .reason = json.at("reason"),
                  .warnings = json.at("warnings"),
                  .absent = json.at("absent"),
                  .ratios = json.at("ratios"),
                  .has_evidence = json.at("status") == "pass" || json.at("status") == "fail",
                  .seconds = json.at("seconds"),
                  .diagnosis = {.where = json.at("where"),
                                .cause = json.at("explanation"),
                                .cause_id = json.at("cause")}};
  if (const Json& module = json.at("module"); !module.is_null()) verdict.module = module;
  if (const Json& found = json.at("finding"); !found.is_null()) {
    verdict.findings.push_back(finding_from(found));
  }
  if (const Json& map = json.at("heat_map"); !map.is_null()) verdict.heat_map = heat_map_from(map);
  if (const Json& shrunk = json.at("shrunk"); !shrunk.is_null()) {
    verdict.shrunk = Shrunk{.name = shrunk.at("name"),
                            .command = shrunk.at("command"),
                            .findings = {finding_from(shrunk.at("finding"))}};
  }
  return verdict;
}

}  // namespace

Json seam_lengths() { return cases::seam_lengths(Tier::smoke); }

Json claim_report_files(const Json& request) {
  claim_reports(report_flags(request.at("files")));
  known_failures(request.at("files"));
  return {};
}

Json publish_model(const Json& request) {
  const Json& files = request.at("files");
  Report report{.backend = request.at("model"),
                .device = request.at("device"),
                .seconds = request.at("seconds"),
                .interrupted = request.at("interrupted")};
  if (!request.at("left_out").empty()) report.left_out[kModelOp] = request.at("left_out");
  KnownFailures known = known_failures(files);
  for (const Json& way : request.at("ways")) {
    known.review_model(report.verdicts.emplace_back(verdict_from(way)));
  }
  if (!report.interrupted) {
    report.stale_known = known.stale_lines();
    if (files.at("update_known"))
      update_known_failures(files.at("known").get<std::string>(), report);
  }
  return {{"text", render_text(report)},
          {"report", render_json(report)},
          {"exit_code", write_reports(report, report_flags(files))}};
}

}  // namespace seamcheck::python
