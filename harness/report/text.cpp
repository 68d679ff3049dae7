// The report for a terminal.
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "core/signature.hpp"
#include "core/text.hpp"
#include "harness/report/report.hpp"

namespace seamcheck {
namespace {

constexpr std::size_t kMostFindings = 4;
constexpr std::size_t kMostReasons = 8;
constexpr std::size_t kLongestName = 300;

// Text from a file or a backend must not drive the terminal.
std::string printable(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char c) { return (c < ' ' && c != '\n') || c == 0x7F; }, '?');
  return text;
}

void add_line(std::string& text, std::string_view label, std::string line) {
  for (auto at = line.find('\n'); at != std::string::npos; at = line.find('\n', at + 1)) {
    line.insert(at + 1, 11, ' ');
  }
  text += fmt::format("  {:<8} {}\n", label, line);
}

void add_findings(std::string& text, const std::vector<Finding>& findings) {
  for (std::size_t i = 0; i < std::min(findings.size(), kMostFindings); ++i) {
    const Check check = findings[i].check;
    add_line(text, "wrong:",
             (check == Check::value ? "" : "[" + to_string(check) + "] ") + findings[i].message);
  }
  if (findings.size() > kMostFindings) {
    add_line(text, "", fmt::format("and {} more", findings.size() - kMostFindings));
  }
}

void add_diagnosis(std::string& text, const Diagnosis& diagnosis) {
  if (!diagnosis.where.empty()) {
    add_line(text, "where:", fmt::format("{}", fmt::join(diagnosis.where, "; ")));
  }
  for (const std::string& line : diagnosis.moved) add_line(text, "moved:", line);
  if (!diagnosis.cause.empty()) add_line(text, "cause:", diagnosis.cause);
}

std::string heading(const Verdict& verdict) {
  constexpr const char* kLabels[] = {"PASS", "FAIL", "UNSUPPORTED", "ERROR", "REFUSED", "KNOWN"};
  const std::string cut = verdict.name.size() > kLongestName ? " ..." : "";
  return fmt::format("{} {}{}\n", kLabels[static_cast<int>(verdict.status)],
                     verdict.name.substr(0, kLongestName), cut);
}

void add_remarks(std::string& text, const Verdict& verdict) {
  if (verdict.sampled_rows > 0) {
    add_line(text, "sampled:", fmt::format("{} rows were judged, not all", verdict.sampled_rows));
  }
  if (!verdict.absent.empty()) {
    add_line(text, "absent:", fmt::format("{} (not judged)", fmt::join(verdict.absent, ", ")));
  }
  for (const std::string& warning : verdict.warnings) add_line(text, "warning:", warning);
}

std::string render_other(const Verdict& verdict) {
  std::string text = heading(verdict);
  if (!verdict.reason.empty()) add_line(text, "reason:", verdict.reason);
  std::vector<std::string> ratios;
  for (const auto& [name, ratio] : verdict.ratios)
    ratios.push_back(fmt::format("{} {:.2f}", name, ratio));
  if (!ratios.empty())
    add_line(text, "judged:", fmt::format("{} (error / limit)", fmt::join(ratios, ", ")));
  add_remarks(text, verdict);
  return text;
}

std::string render_counts(const std::string& title, const std::map<std::string, int64_t>& counts) {
  std::vector<std::pair<std::string, int64_t>> sorted(counts.begin(), counts.end());
  std::ranges::stable_sort(sorted,
                           [](const auto& a, const auto& b) { return a.second > b.second; });
  std::string text = sorted.empty() ? "" : title + "\n";
  for (std::size_t i = 0; i < std::min(sorted.size(), kMostReasons); ++i) {
    text += fmt::format("  {:>6}  {}\n", sorted[i].second, sorted[i].first);
  }
  if (sorted.size() > kMostReasons) {
    text +=
        fmt::format("          and {} more, in the JSON report\n", sorted.size() - kMostReasons);
  }
  return text + (sorted.empty() ? "" : "\n");
}

std::string render_fitting(const Report& report) {
  std::map<std::string, int64_t> counts;
  int64_t fitted = 0;
  for (const Verdict& verdict : report.verdicts) {
    fitted += verdict.fitted.empty() ? 0 : 1;
    for (const std::string& key : verdict.fitted) ++counts[key];
  }
  return render_counts(fmt::format("{} cases were fitted to the backend, by a change of:", fitted),
                       counts);
}

std::string render_tallies(const Report& report) {
  std::map<std::string, int64_t> reasons;
  std::map<std::string, int64_t> known;
  std::map<std::string, int64_t> absent;
  std::map<std::string, int64_t> warnings;
  for (const Verdict& verdict : report.verdicts) {
    if (verdict.status == Status::unsupported) ++reasons[verdict.reason];
    if (verdict.status == Status::known) ++known[verdict.reason];
    for (const std::string& name : verdict.absent) ++absent[verdict.op + " " + name];
    for (const std::string& warning : verdict.warnings) {
      // In the matrix, other cases prove what one with all-zero results cannot.
      if (!warning.ends_with(kProvesLittle)) ++warnings[verdict.op + ": " + warning];
    }
  }
  return render_fitting(report) + render_counts("Known failures:", known) +
         render_counts("Unsupported, and so not judged:", reasons) +
         render_counts("Outputs that the backend did not give:", absent) +
         render_counts("Warnings:", warnings);
}

std::string render_table(const Report& report) {
  constexpr const char* kRow = "{:<14} {:>7} {:>6} {:>12} {:>6}  {:>17}\n";
  std::string text =
      fmt::format(kRow, "op", "pass", "fail", "unsupported", "error", "worst error/limit");
  for (const Signature& op : signatures()) {
    Summary counts;
    double worst = 0;
    bool any = false;
    for (const Verdict& verdict : report.verdicts) {
      if (verdict.op != op.name) continue;
      any = true;
      counts.add(verdict);
      worst = std::max(worst, verdict.worst_ratio());
    }
    if (!any) continue;
    text += fmt::format(kRow, op.name, counts.pass, counts.fail, counts.unsupported, counts.error,
                        fmt::format(fmt::runtime(worst < 1000 ? "{:.2f}" : "{:.1e}"), worst));
  }
  return text + "\n";
}

std::string module_name(const std::string& module) {
  return module.empty() ? "(the root)" : module;
}

// One line for each way of a model check.
std::string render_ways(const Report& report) {
  std::string text;
  for (const Verdict& verdict : report.verdicts) {
    std::string remark = verdict.reason;
    if (verdict.status == Status::pass) {
      remark = fmt::format("{:.2f} of the limit", verdict.worst_ratio());
    } else if (verdict.status == Status::fail && verdict.module) {
      remark = "in " + module_name(*verdict.module);
    }
    text += fmt::format("{:<12} {:<12} {}\n", verdict.format, to_string(verdict.status), remark);
  }
  std::set<std::string> warnings;
  for (const Verdict& verdict : report.verdicts) {
    warnings.insert(verdict.warnings.begin(), verdict.warnings.end());
  }
  for (const std::string& warning : warnings) text += "Warning: " + warning + "\n";
  return text + "\n";
}

bool is_of_model(const Report& report) {
  return !report.verdicts.empty() && report.verdicts[0].op == kModelOp;
}

std::string render_list(const std::string& title, const std::vector<std::string>& lines,
                        std::size_t most) {
  std::string text = lines.empty() ? "" : title + "\n";
  for (std::size_t i = 0; i < std::min(lines.size(), most); ++i) text += "  " + lines[i] + "\n";
  if (lines.size() > most)
    text += fmt::format("  and {} more, in the JSON report\n", lines.size() - most);
  return text;
}

}  // namespace

std::string render_caveats(const Report& report) {
  std::vector<std::string> left_out;
  for (const auto& [op, names] : report.left_out)
    left_out.push_back(fmt::format("{}: {}", op, fmt::join(names, ", ")));
  std::string text =
      render_list("Passed over, as no case files:", report.passed_over, kMostReasons) +
      render_list("Never judged:", left_out, left_out.size()) +
      render_list("These known failures now pass, so remove their lines:", report.stale_known,
                  kMostReasons);
  const Summary all = report.summary();
  if (all.interrupted) {
    text += "The run was interrupted, and this is what it had judged.\n";
  } else if (all.exit_code() == 2 && all.refused == 0) {
    text += fmt::format(
        "There is no evidence, as nothing was judged: {}.\n",
        is_of_model(report) ? "the model serves none of these ways"
        : all.pass == 0     ? "the backend supports no selected case"
                        : "the cases that passed were invalid ones, or ones that zeros would pass");
  }
  return printable(text);
}

std::string render_failure(const Verdict& verdict) {
  std::string text = heading(verdict);
  if (verdict.findings.empty() || verdict.status == Status::error) {
    add_line(text, "reason:", verdict.reason);
  }
  if (verdict.module) add_line(text, "module:", module_name(*verdict.module));
  add_findings(text, verdict.findings);
  add_diagnosis(text, verdict.diagnosis);
  add_remarks(text, verdict);
  if (!verdict.command.empty()) add_line(text, "repeat:", verdict.command);
  if (const std::optional<Shrunk>& shrunk = verdict.shrunk) {
    add_line(text, "shrunk:", shrunk->command);
    // Indented, since these lines are about the shrunk case alone.
    std::string own;
    add_findings(own, shrunk->findings);
    add_diagnosis(own, shrunk->diagnosis);
    for (const std::string& line : split(own, "\n")) text += "  " + line + "\n";
  }
  return printable(text);
}

std::string render_text(const Report& report) {
  constexpr std::size_t kFewCases = 8;
  const bool lists_all = report.backend.empty() || report.verdicts.size() <= kFewCases;
  std::string text;
  for (const Verdict& verdict : report.verdicts) {
    if (lists_all && !verdict.failed() && !is_of_model(report))
      text += render_other(verdict) + "\n";
  }
  for (const std::vector<const Verdict*>& group : report.failure_groups()) {
    text += render_failure(*group[0]);
    if (group.size() > 1) {
      add_line(text, "alike:",
               fmt::format("{} more of this kind ({})", group.size() - 1, group[0]->kind()));
    }
    text += "\n";
  }
  if (!lists_all) text += render_tallies(report);
  const auto has_op = [](const Verdict& verdict) { return !verdict.op.empty(); };
  if (is_of_model(report)) {
    text += render_ways(report);
  } else if (std::ranges::count_if(report.verdicts, has_op) > 1) {
    text += render_table(report);
  }
  text += render_caveats(report);
  const Summary all = report.summary();
  text += fmt::format("{} passed, {} failed, {} unsupported, {} errors", all.pass, all.fail,
                      all.unsupported, all.error);
  if (all.known > 0) text += fmt::format(", {} known", all.known);
  if (all.refused > 0) text += fmt::format(", {} refused", all.refused);
  if (!report.backend.empty()) text += " on " + report.backend;
  return printable(text + fmt::format(" in {:.1f} s\n", report.seconds));
}

}  // namespace seamcheck
