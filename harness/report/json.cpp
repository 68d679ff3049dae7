#include <cmath>
#include <nlohmann/json.hpp>

#include "core/version.hpp"
#include "harness/report/report.hpp"

namespace seamcheck {
namespace {

using Json = nlohmann::ordered_json;

// JSON has no such numbers, so they become "inf", "-inf" and "nan".
Json number(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : (value > 0 ? "inf" : "-inf");
}

Json to_json(const Finding& finding) {
  Json json = {{"check", to_string(finding.check)},
               {"tensor", finding.tensor},
               {"message", finding.message}};
  if (!finding.site) return json;
  const Site& site = *finding.site;
  for (const auto& [key, index] : {std::pair{"sequence", site.sequence},
                                   {"position", site.position},
                                   {"rank", site.rank},
                                   {"row", site.row},
                                   {"head", site.head},
                                   {"channel", site.channel}}) {
    if (index >= 0) json[key] = index;
  }
  json["got"] = number(site.got);
  json["expected"] = number(site.expected);
  json["limit"] = number(site.limit);
  return json;
}

void add_failure(Json& json, const std::vector<Finding>& findings, const Diagnosis& diagnosis) {
  json["findings"] = Json::array();
  for (const Finding& finding : findings) json["findings"].push_back(to_json(finding));
  json["diagnosis"] = {{"where", diagnosis.where},
                       {"moved", diagnosis.moved},
                       {"cause", diagnosis.cause},
                       {"cause_id", diagnosis.cause_id}};
}

void add_way(Json& json, const Verdict& verdict) {
  const Site site = verdict.findings.empty() ? Site{} : verdict.findings[0].site.value_or(Site{});
  json["way"] = verdict.format;
  json["module"] = verdict.module ? Json(*verdict.module) : Json();
  json["sequence"] = site.sequence < 0 ? Json() : Json(site.sequence);
  json["position"] = site.position < 0 ? Json() : Json(site.position);
  json["cause"] = verdict.diagnosis.cause_id.empty() ? Json() : Json(verdict.diagnosis.cause_id);
}

Json to_json(const Verdict& verdict) {
  Json json = {{"name", verdict.name},
               {"op", verdict.op},
               {"format", verdict.format},
               {"dtype", verdict.dtype},
               {"cp", verdict.cp},
               {"status", to_string(verdict.status)},
               {"reason", verdict.reason},
               {"seconds", verdict.seconds},
               {"worst_ratio", number(verdict.worst_ratio())},
               {"ratios", Json::object()},
               {"absent", verdict.absent},
               {"warnings", verdict.warnings},
               {"sampled_rows", verdict.sampled_rows}};
  for (const auto& [tensor, ratio] : verdict.ratios) json["ratios"][tensor] = number(ratio);
  if (!verdict.fitted.empty()) json["fitted"] = verdict.fitted;
  if (verdict.op == kModelOp) add_way(json, verdict);
  if (!verdict.failed()) return json;
  json["kind"] = verdict.kind();
  json["command"] = verdict.command;
  add_failure(json, verdict.findings, verdict.diagnosis);
  if (const std::optional<Shrunk>& shrunk = verdict.shrunk) {
    json["shrunk"] = {{"name", shrunk->name}, {"command", shrunk->command}};
    add_failure(json["shrunk"], shrunk->findings, shrunk->diagnosis);
  }
  return json;
}

}  // namespace

std::string render_json(const Report& report) {
  const Summary all = report.summary();
  Json json = {{"seamcheck_report", 1},
               {"version", version()},
               {"backend", report.backend},
               {"device", report.device},
               {"seconds", report.seconds},
               {"summary",
                {{"pass", all.pass},
                 {"fail", all.fail},
                 {"unsupported", all.unsupported},
                 {"error", all.error}}},
               {"refused", all.refused},
               {"left_out", report.left_out},
               {"passed_over", report.passed_over},
               {"stale_known", report.stale_known},
               {"interrupted", report.interrupted},
               {"exit_code", all.exit_code()},
               {"cases", Json::array()}};
  if (all.known > 0) json["summary"]["known"] = all.known;
  for (const Verdict& verdict : report.verdicts) json["cases"].push_back(to_json(verdict));
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace seamcheck
