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

using page::json_array;
using page::json_number;
using page::json_object;
using page::json_string;

constexpr std::size_t detailed_bytes = 1'500'000;  // Later failures get one line each,
constexpr std::size_t listed_bytes = 2'000'000;    // and still later ones are only counted.
constexpr std::size_t max_table_rows = 200;
constexpr std::size_t max_text_bytes = 20'000;

using Verdicts = std::vector<const Verdict*>;

std::string text_json(const std::string& text) {
  return json_string(text.size() > max_text_bytes ? text.substr(0, max_text_bytes) + "..." : text);
}

std::string texts_json(const std::vector<std::string>& texts) {
  return json_array(texts, text_json);
}

std::string joined(const std::vector<std::string>& values) {
  return json_array(values, [](const std::string& value) { return value; });
}

// The place of a case in the grid.
auto cell_of(const Verdict& verdict) { return std::tuple(verdict.op, verdict.format, verdict.cp); }

page::JsonMembers cell_members(const Verdict& verdict) {
  return {{"op", json_string(verdict.op)},
          {"format", json_string(verdict.format)},
          {"cp", json_number(verdict.cp)}};
}

template <typename KeyOf>
auto group_by(const Verdicts& verdicts, const KeyOf& key_of) {
  std::map<decltype(key_of(*verdicts.front())), Verdicts> groups;
  for (const Verdict* verdict : verdicts) groups[key_of(*verdict)].push_back(verdict);
  return groups;
}

template <typename Predicate>
Verdicts those(const Report& report, const Predicate& is_wanted) {
  Verdicts wanted;
  for (const Verdict& verdict : report.verdicts) {
    if (is_wanted(verdict)) wanted.push_back(&verdict);
  }
  return wanted;
}

std::string summary_json(const Summary& summary) {
  return json_object({{"pass", json_number(summary.pass)},
                      {"fail", json_number(summary.fail)},
                      {"error", json_number(summary.error)},
                      {"unsupported", json_number(summary.unsupported)},
                      {"refused", json_number(summary.refused)}});
}

std::string grid_json(const Report& report) {
  const Verdicts placed = those(report, [](const Verdict& v) { return !v.op.empty(); });
  return json_array(group_by(placed, cell_of), [](const auto& cell) {
    Summary summary;
    double worst = 0;
    for (const Verdict* verdict : cell.second) {
      summary.add(verdict->status);
      if (verdict->status == Status::pass) worst = std::max(worst, verdict->worst_ratio());
    }
    page::JsonMembers members = cell_members(*cell.second.front());
    members.emplace_back("counts", summary_json(summary));
    members.emplace_back("worst", json_number(worst, 3));
    return json_object(members);
  });
}

// For each op and dtype, the worst error over limit of each output.
std::string headroom_json(const Verdicts& passed) {
  const auto groups = group_by(passed, [](const Verdict& v) { return std::pair(v.op, v.dtype); });
  return json_array(groups, [](const auto& group) {
    std::map<std::string, double> worst;
    for (const Verdict* verdict : group.second) {
      for (const auto& [output, ratio] : verdict->ratios) {
        worst[output] = std::max(worst[output], ratio);
      }
    }
    page::JsonMembers outputs;
    for (const auto& [output, ratio] : worst) outputs.emplace_back(output, json_number(ratio, 3));
    return json_object({{"op", json_string(group.first.first)},
                        {"dtype", json_string(group.first.second)},
                        {"cases", json_number(group.second.size())},
                        {"outputs", json_object(outputs)}});
  });
}

std::string closest_json(const Verdicts& passed) {
  std::vector<std::pair<double, const Verdict*>> ranked;
  for (const Verdict* verdict : passed) ranked.emplace_back(-verdict->worst_ratio(), verdict);
  std::sort(ranked.begin(), ranked.end());
  ranked.resize(std::min(ranked.size(), max_table_rows));
  return json_array(ranked, [](const auto& entry) {
    return json_object({{"name", text_json(entry.second->name)},
                        {"ratio", json_number(-entry.first, 3)},
                        {"absent", texts_json(entry.second->absent)},
                        {"sampledRows", json_number(entry.second->sampled_rows)}});
  });
}

// Refusals, warnings and reasons for not supporting a case: each text once, the commonest first.
std::string remarks_json(const Report& report) {
  std::map<std::string, std::map<std::string, Verdicts>> by_kind;
  for (const Verdict& verdict : report.verdicts) {
    if (verdict.status == Status::unsupported || verdict.status == Status::refused) {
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
      return json_object({{"text", text_json(remark.first)},
                          {"cases", json_number(remark.second.size())},
                          {"example", text_json(remark.second.front()->name)}});
    };
    return json_object({{"kind", json_string(kind.first)},
                        {"remarks", json_array(texts, remark_json)},
                        {"unlisted", json_number(kind.second.size() - texts.size())}});
  });
}

// One character for a cell, which heat_map.js reads back: its code is 63 plus 0 for "not judged",
// 1 for no error, 63 for "off the scale", or n for a ratio of at most 2^((n - 18) / 2).
char encode_cell(float ratio) {
  if (std::isnan(ratio)) return 63;
  if (ratio <= 0) return 64;
  return static_cast<char>(63 + std::clamp(std::ceil(2 * std::log2(double{ratio})) + 18, 2., 63.));
}

std::string heat_map_json(const HeatMap& map) {
  std::string cells(map.cells.size(), ' ');
  std::transform(map.cells.begin(), map.cells.end(), cells.begin(), encode_cell);
  const auto span_json = [](const HeatMap::Span& span) {
    return joined({json_number(span.begin), json_number(span.end), json_number(span.label)});
  };
  return json_object({{"tensor", json_string(map.tensor)},
                      {"rows", json_number(map.rows)},
                      {"heads", json_number(map.heads)},
                      {"rowsPerColumn", json_number(map.rows_per_column)},
                      {"headsPerLine", json_number(map.heads_per_line)},
                      {"columns", json_number(map.columns)},
                      {"lines", json_number(map.lines)},
                      {"cells", json_string(cells)},
                      {"sequences", json_array(map.sequences, span_json)},
                      {"padding", json_array(map.padding, span_json)},
                      {"ranks", json_array(map.ranks, span_json)}});
}

// What a Verdict and its Shrunk have in common.
template <typename Failure>
page::JsonMembers account_of(const Failure& failure) {
  const auto finding_json = [](const Finding& finding) { return text_json(finding.message); };
  return {{"name", text_json(failure.name)},
          {"command", json_string(failure.command)},
          {"findings", json_array(failure.findings, finding_json)},
          {"where", texts_json(failure.diagnosis.where)},
          {"moved", texts_json(failure.diagnosis.moved)},
          {"cause", text_json(failure.diagnosis.cause)}};
}

std::string failure_json(const Verdict& verdict, bool detailed) {
  page::JsonMembers members = cell_members(verdict);
  members.emplace_back("reason", text_json(verdict.reason));
  if (!detailed) {
    members.emplace_back("name", text_json(verdict.name));
    return json_object(members);
  }
  for (auto& member : account_of(verdict)) members.push_back(std::move(member));
  if (verdict.heat_map) members.emplace_back("heatMap", heat_map_json(*verdict.heat_map));
  if (verdict.shrunk) members.emplace_back("shrunk", json_object(account_of(*verdict.shrunk)));
  return json_object(members);
}

std::string failures_json(const Report& report) {
  const std::vector<Verdicts> groups = report.failure_groups();
  // The budget goes first to the first of each group, then to one for each of a group's cells in
  // the grid, then to the rest; within a turn, the groups alternate.
  std::vector<std::tuple<int, std::size_t, std::size_t>> queue;  // turn, member, group
  for (std::size_t group = 0; group < groups.size(); ++group) {
    std::set<decltype(cell_of(Verdict{}))> cells;
    for (std::size_t member = 0; member < groups[group].size(); ++member) {
      const bool opens_cell = cells.insert(cell_of(*groups[group][member])).second;
      queue.emplace_back(member == 0 ? 0 : opens_cell ? 1 : 2, member, group);
    }
  }
  std::sort(queue.begin(), queue.end());

  std::vector<std::vector<std::string>> listed(groups.size());
  std::size_t spent = 0;
  for (const auto& [turn, member, group] : queue) {
    if (turn > 0 && spent > listed_bytes) break;
    listed[group].push_back(failure_json(*groups[group][member], spent < detailed_bytes));
    spent += listed[group].back().size();
  }
  std::vector<std::string> result;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    const Verdict& first = *groups[group].front();
    const bool has_finding = !first.findings.empty();
    result.push_back(json_object(
        {{"status", json_string(to_string(first.status))},
         {"check", json_string(has_finding ? to_string(first.findings.front().check) : "")},
         {"tensor", json_string(has_finding ? first.findings.front().tensor : "")},
         {"count", json_number(groups[group].size())},
         {"cases", joined(listed[group])}}));
  }
  return joined(result);
}

}  // namespace

std::string render_html(const Report& report) {
  // An invalid case passes by being refused, and so says nothing about accuracy.
  const Verdicts measured =
      those(report, [](const Verdict& v) { return v.status == Status::pass && !v.ratios.empty(); });
  const Summary summary = report.summary();
  const std::string data = json_object({{"backend", json_string(report.backend)},
                                        {"device", json_string(report.device)},
                                        {"seconds", json_number(report.seconds, 3)},
                                        {"counts", summary_json(summary)},
                                        {"exitCode", json_number(summary.exit_code())},
                                        {"grid", grid_json(report)},
                                        {"groups", failures_json(report)},
                                        {"headroom", headroom_json(measured)},
                                        {"closest", closest_json(measured)},
                                        {"remarks", remarks_json(report)}});
  return page::render({.title = "Seamcheck report",
                       .body = assets::body_html,
                       .data = data,
                       .scripts = {assets::heat_map_js, assets::main_js}});
}

}  // namespace seamcheck
