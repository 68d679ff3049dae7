// Writes the data that html/*.js draws. The page stays small however large the run: passing cases
// are summed up, and failures are spelt out only until a budget of bytes is spent.
#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include "harness/report/page/page.hpp"
#include "harness/report/report.hpp"
#include "report_assets.hpp"

namespace seamcheck {
namespace {

using page::Json;
using page::json_array;
using page::rounded;

constexpr std::size_t detailed_bytes = 1'500'000;  // Later failures get one line each,
constexpr std::size_t listed_bytes = 2'000'000;    // and still later ones are only counted.
constexpr std::size_t max_table_rows = 200;
constexpr std::size_t max_text_bytes = 20'000;

using Verdicts = std::vector<const Verdict*>;

Json text_json(const std::string& text) {
  return text.size() > max_text_bytes ? text.substr(0, max_text_bytes) + "..." : text;
}

Json texts_json(const std::vector<std::string>& texts) { return json_array(texts, text_json); }

// The place of a case in the grid.
auto cell_of(const Verdict& verdict) { return std::tuple(verdict.op, verdict.format, verdict.cp); }

Json cell_members(const Verdict& verdict) {
  return {{"op", verdict.op}, {"format", verdict.format}, {"cp", verdict.cp}};
}

template <typename KeyOf>
auto group_by(const Verdicts& verdicts, const KeyOf& key_of) {
  std::map<decltype(key_of(*verdicts.front())), Verdicts> groups;
  for (const Verdict* verdict : verdicts) groups[key_of(*verdict)].push_back(verdict);
  return groups;
}

template <typename Predicate>
Verdicts verdicts_where(const Report& report, const Predicate& is_wanted) {
  Verdicts wanted;
  for (const Verdict& verdict : report.verdicts) {
    if (is_wanted(verdict)) wanted.push_back(&verdict);
  }
  return wanted;
}

Json summary_json(const Summary& summary) {
  return {{"pass", summary.pass},   {"fail", summary.fail},
          {"error", summary.error}, {"unsupported", summary.unsupported},
          {"known", summary.known}, {"refused", summary.refused}};
}

Json grid_json(const Report& report) {
  const Verdicts placed = verdicts_where(report, [](const Verdict& v) { return !v.op.empty(); });
  return json_array(group_by(placed, cell_of), [](const auto& cell) {
    Summary summary;
    double worst = 0;
    for (const Verdict* verdict : cell.second) {
      summary.add(*verdict);
      if (verdict->status == Status::pass) worst = std::max(worst, verdict->worst_ratio());
    }
    Json members = cell_members(*cell.second.front());
    members["counts"] = summary_json(summary);
    members["worst"] = rounded(worst, 3);
    return members;
  });
}

// For each op and dtype, the worst error over limit of each output.
Json headroom_json(const Verdicts& passed) {
  const auto groups = group_by(passed, [](const Verdict& v) { return std::pair(v.op, v.dtype); });
  return json_array(groups, [](const auto& group) {
    std::map<std::string, double> worst;
    for (const Verdict* verdict : group.second) {
      for (const auto& [output, ratio] : verdict->ratios) {
        worst[output] = std::max(worst[output], rounded(ratio, 3));
      }
    }
    return Json{{"op", group.first.first},
                {"dtype", group.first.second},
                {"cases", group.second.size()},
                {"outputs", worst}};
  });
}

Json closest_json(const Verdicts& passed) {
  std::vector<std::pair<double, const Verdict*>> ranked;
  for (const Verdict* verdict : passed) ranked.emplace_back(-verdict->worst_ratio(), verdict);
  std::sort(ranked.begin(), ranked.end());
  ranked.resize(std::min(ranked.size(), max_table_rows));
  return json_array(ranked, [](const auto& entry) {
    return Json{{"name", text_json(entry.second->name)},
                {"ratio", rounded(-entry.first, 3)},
                {"absent", texts_json(entry.second->absent)},
                {"sampledRows", entry.second->sampled_rows}};
  });
}

// Refusals, warnings and reasons for not supporting a case: each text once, the commonest first.
Json remarks_json(const Report& report) {
  std::map<std::string, std::map<std::string, Verdicts>> by_kind;
  for (const Verdict& verdict : report.verdicts) {
    if (verdict.status == Status::unsupported || verdict.status == Status::refused ||
        verdict.status == Status::known) {
      by_kind[to_string(verdict.status)][verdict.reason].push_back(&verdict);
    }
    for (const std::string& text : verdict.warnings) by_kind["warning"][text].push_back(&verdict);
  }
  return json_array(by_kind, [](const auto& kind) {
    std::vector<std::pair<std::string, Verdicts>> texts(kind.second.begin(), kind.second.end());
    std::stable_sort(texts.begin(), texts.end(), [](const auto& a, const auto& b) {
      return a.second.size() > b.second.size();
    });
    texts.resize(std::min(texts.size(), max_table_rows));
    const auto remark_json = [](const auto& remark) {
      return Json{{"text", text_json(remark.first)},
                  {"cases", remark.second.size()},
                  {"example", text_json(remark.second.front()->name)}};
    };
    return Json{{"kind", kind.first},
                {"remarks", json_array(texts, remark_json)},
                {"unlisted", kind.second.size() - texts.size()}};
  });
}

// One character for a cell, which heat_map.js reads back: its code is 63 plus 0 for "not judged",
// 1 for no error, 63 for "off the scale", or n for a ratio of at most 2^((n - 18) / 2).
char encode_cell(float ratio) {
  if (std::isnan(ratio)) return 63;
  if (ratio <= 0) return 64;
  return static_cast<char>(63 + std::clamp(std::ceil(2 * std::log2(double{ratio})) + 18, 2., 63.));
}

Json heat_map_json(const HeatMap& map) {
  std::string cells(map.cells.size(), ' ');
  std::transform(map.cells.begin(), map.cells.end(), cells.begin(), encode_cell);
  const auto span_json = [](const HeatMap::Span& span) {
    return Json{span.begin, span.end, span.label};
  };
  return {{"tensor", map.tensor},
          {"rows", map.rows},
          {"heads", map.heads},
          {"rowsPerColumn", map.rows_per_column},
          {"headsPerLine", map.heads_per_line},
          {"columns", map.columns},
          {"lines", map.lines},
          {"cells", cells},
          {"lineNames", texts_json(map.line_names)},
          {"sequences", json_array(map.sequences, span_json)},
          {"padding", json_array(map.padding, span_json)},
          {"ranks", json_array(map.ranks, span_json)}};
}

// What a Verdict and its Shrunk have in common.
template <typename Failure>
Json findings_json(const Failure& failure) {
  const auto finding_json = [](const Finding& finding) { return text_json(finding.message); };
  return {{"name", text_json(failure.name)},
          {"command", failure.command},
          {"findings", json_array(failure.findings, finding_json)},
          {"where", texts_json(failure.diagnosis.where)},
          {"moved", texts_json(failure.diagnosis.moved)},
          {"cause", text_json(failure.diagnosis.cause)}};
}

Json failure_json(const Verdict& verdict, bool detailed) {
  Json members = cell_members(verdict);
  members["reason"] = text_json(verdict.reason);
  if (!detailed) {
    members["name"] = text_json(verdict.name);
    return members;
  }
  members.update(findings_json(verdict));
  if (verdict.module) members["module"] = text_json(*verdict.module);
  if (verdict.heat_map) members["heatMap"] = heat_map_json(*verdict.heat_map);
  if (verdict.shrunk) members["shrunk"] = findings_json(*verdict.shrunk);
  return members;
}

Json failures_json(const Report& report) {
  const std::vector<Verdicts> groups = report.failure_groups();
  // The budget goes first to the first of each group, then to one for each of a group's cells in
  // the grid, then to the rest; within a priority, the groups alternate.
  std::vector<std::tuple<int, std::size_t, std::size_t>> queue;  // priority, member, group
  for (std::size_t group = 0; group < groups.size(); ++group) {
    std::set<decltype(cell_of(Verdict{}))> cells;
    for (std::size_t member = 0; member < groups[group].size(); ++member) {
      const bool opens_cell = cells.insert(cell_of(*groups[group][member])).second;
      queue.emplace_back(member == 0 ? 0 : opens_cell ? 1 : 2, member, group);
    }
  }
  std::sort(queue.begin(), queue.end());

  std::vector<std::vector<Json>> listed(groups.size());
  std::size_t spent = 0;
  for (const auto& [priority, member, group] : queue) {
    if (priority > 0 && spent > listed_bytes) break;
    listed[group].push_back(failure_json(*groups[group][member], spent < detailed_bytes));
    spent += page::serialize(listed[group].back()).size();
  }
  Json result = Json::array();
  for (std::size_t group = 0; group < groups.size(); ++group) {
    const Verdict& first = *groups[group].front();
    const bool has_finding = !first.findings.empty();
    result.push_back({{"status", to_string(first.status)},
                      {"check", has_finding ? to_string(first.findings.front().check) : ""},
                      {"tensor", has_finding ? first.findings.front().tensor : ""},
                      {"count", groups[group].size()},
                      {"cases", listed[group]}});
  }
  return result;
}

}  // namespace

std::string render_html(const Report& report) {
  // An invalid case passes by being refused, and so says nothing about accuracy.
  const Verdicts measured = verdicts_where(
      report, [](const Verdict& v) { return v.status == Status::pass && !v.ratios.empty(); });
  const Summary summary = report.summary();
  const Json data = {{"backend", report.backend},
                     {"device", report.device},
                     {"seconds", rounded(report.seconds, 3)},
                     {"counts", summary_json(summary)},
                     {"exitCode", summary.exit_code()},
                     {"caveats", render_caveats(report)},
                     {"grid", grid_json(report)},
                     {"groups", failures_json(report)},
                     {"headroom", headroom_json(measured)},
                     {"closest", closest_json(measured)},
                     {"remarks", remarks_json(report)}};
  return page::render({.title = "Seamcheck report",
                       .body = assets::body_html,
                       .data = data,
                       .scripts = {assets::heat_map_js, assets::main_js}});
}

}  // namespace seamcheck
