#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "harness/report/report.hpp"

namespace seamcheck {
namespace {

// XML 1.0 cannot hold broken UTF-8, control characters, U+FFFE or U+FFFF, even escaped.
std::string escaped(std::string text) {
  using nlohmann::json;
  if (std::ranges::any_of(text, [](unsigned char c) { return c >= 0x80; })) {
    text = json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace));
    for (const char* forbidden : {"\uFFFE", "\uFFFF"}) {
      for (auto at = text.find(forbidden); at != std::string::npos; at = text.find(forbidden, at)) {
        text.replace(at, 3, "\uFFFD");
      }
    }
  }
  std::string xml;
  for (const unsigned char c : text) {
    if (std::string_view("<>&\"\n").find(static_cast<char>(c)) != std::string_view::npos) {
      xml += fmt::format("&#{};", static_cast<int>(c));
    } else {
      xml += c < ' ' ? '?' : static_cast<char>(c);
    }
  }
  return xml;
}

std::string counts_of(const std::vector<const Verdict*>& verdicts) {
  Summary counts;
  double seconds = 0;
  for (const Verdict* verdict : verdicts) {
    counts.add(*verdict);
    seconds += verdict->seconds;
  }
  return fmt::format(R"(tests="{}" failures="{}" errors="{}" skipped="{}" time="{:.3f}")",
                     verdicts.size(), counts.fail, counts.error + counts.refused,
                     counts.unsupported + counts.known, seconds);
}

std::string test_case(const std::string& suite, const Verdict& verdict) {
  const std::string opening = fmt::format(R"(    <testcase classname="{}" name="{}" time="{:.3f}")",
                                          suite, escaped(verdict.name), verdict.seconds);
  if (verdict.status == Status::pass) return opening + "/>\n";
  const char* tag = "error";
  if (verdict.status == Status::fail) tag = "failure";
  if (verdict.status == Status::unsupported || verdict.status == Status::known) tag = "skipped";
  return fmt::format("{0}>\n      <{1} message=\"{2}\">{3}</{1}>\n    </testcase>\n", opening, tag,
                     escaped(verdict.reason),
                     verdict.failed() ? escaped(render_failure(verdict)) : "");
}

}  // namespace

std::string render_junit(const Report& report) {
  std::vector<const Verdict*> all;
  std::map<std::string, std::vector<const Verdict*>> suites;
  // A reader of this file alone must not take a run that failed as a whole for a success.
  const Summary summary = report.summary();
  const Verdict whole{
      .name = "the run as a whole", .status = Status::error, .reason = render_caveats(report)};
  if (summary.exit_code() != 0 && summary.fail + summary.error + summary.refused == 0) {
    all.push_back(suites["seamcheck"].emplace_back(&whole));
  }
  for (const Verdict& verdict : report.verdicts) {
    all.push_back(&verdict);
    const std::string source = report.backend.empty() ? "files" : report.backend;
    suites[escaped(source + "." + (verdict.op.empty() ? "refused" : verdict.op))].push_back(
        &verdict);
  }
  std::string xml = fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"seamcheck\" {}>\n",
      counts_of(all));
  for (const auto& [suite, verdicts] : suites) {
    xml += fmt::format("  <testsuite name=\"{}\" {}>\n", suite, counts_of(verdicts));
    for (const Verdict* verdict : verdicts) xml += test_case(suite, *verdict);
    xml += "  </testsuite>\n";
  }
  return xml + "</testsuites>\n";
}

}  // namespace seamcheck
