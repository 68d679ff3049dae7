// A comparison in words: for a terminal, and as Markdown for a pull request.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "harness/perf/gate.hpp"

namespace seamcheck::perf {
namespace {

// GitHub refuses a comment of more than 65,536 characters.
constexpr std::size_t max_markdown_table_bytes = 28000;

// In the order of Outcome.
constexpr std::array outcome_words = {"wrong",        "broken",    "vanished",        "slower",
                                      "maybe slower", "unsettled", "errored",         "accepted",
                                      "faster",       "new",       "within threshold"};

// By exit code.
constexpr std::array verdicts = {"no regression", "regression", "cannot tell"};

// Control characters could end a line or steer a terminal.
std::string printable(std::string text) {
  std::replace_if(
      text.begin(), text.end(), [](unsigned char c) { return c < ' ' || c == 0x7F; }, '?');
  return text;
}

// Inside code, user text makes no markup, link or mention.
std::string markdown_code(const std::string& raw) {
  const std::string text = printable(raw);
  if (text.empty()) return "";
  if (text.find_first_of("`|\\<>&") == std::string::npos) return "`" + text + "`";
  std::string escaped;
  for (const char c : text) {
    escaped += std::ispunct(static_cast<unsigned char>(c)) && c != '/' && c != ','
                   ? fmt::format("&#{};", static_cast<int>(c))
                   : std::string(1, c);
  }
  return "<code>" + escaped + "</code>";
}

std::string time_text(const std::optional<Spread>& spread) {
  if (!spread) return "-";
  constexpr std::array units = {"ns", "us", "ms", "s"};
  double time = spread->median;
  std::size_t unit = 0;
  for (; time >= 1000 && unit + 1 < units.size(); ++unit) time /= 1000;
  std::string text = fmt::format("{:.4g} {}", time, units[unit]);
  if (spread->repetitions > 1) {
    text += fmt::format(" \u00b1{:.1f}%", 50 * (spread->high - spread->low) / spread->median);
  }
  return text;
}

std::string change_text(const Change& change) {
  return change.before && change.after ? fmt::format("{:+.1f}%", 100 * (change.ratio - 1)) : "-";
}

std::string outcome_text(const Change& change) {
  return std::string(change.peer ? "peer " : "") + to_string(change.outcome);
}

// By outcome, then the largest slowdown first.
std::vector<Change> in_order(std::vector<Change> changes) {
  std::stable_sort(changes.begin(), changes.end(), [](const Change& a, const Change& b) {
    return std::tie(a.peer, a.outcome, b.ratio) < std::tie(b.peer, b.outcome, a.ratio);
  });
  return changes;
}

// The lines of accepted.txt that would let the slowdowns and removals pass.
std::vector<std::string> acceptance_lines(const Comparison& comparison) {
  const std::string key = comparison.acceptance_key.empty() ? "COMMIT" : comparison.acceptance_key;
  std::vector<std::string> lines;
  for (const Change& change : comparison.changes) {
    if (!change.fails() || change.outcome < Outcome::vanished || lines.size() == 10) continue;
    lines.push_back(printable(fmt::format("{} {} # why", key, change.name).substr(0, 500)));
  }
  return lines;
}

std::string how_to_accept(const Comparison& comparison) {
  return fmt::format(
      "If a slowdown or a removal is meant, {}add a line like this to the history's accepted.txt:",
      comparison.acceptance_key.empty() ? "name the new revision with --commit COMMIT, and " : "");
}

std::string summary(const Comparison& comparison) {
  std::string text;
  for (std::size_t i = 0; i < outcome_words.size(); ++i) {
    if (const int count = comparison.count(static_cast<Outcome>(i)); count > 0) {
      text += fmt::format("{}{} {}", text.empty() ? "" : ", ", count, outcome_words[i]);
    }
  }
  text = fmt::format("{} (threshold {:g}%).", text.empty() ? "No benchmark of your own" : text,
                     100 * comparison.options.threshold);
  if (comparison.exit_code() == 2 || comparison.count(Outcome::suspect) > 0 ||
      comparison.count(Outcome::unsettled) > 0) {
    text += " " + comparison.needed;
  }
  return text;
}

std::string markdown_table(const std::vector<const Change*>& changes) {
  std::string table = "| Benchmark | Old | New | Change | Outcome |\n|---|--:|--:|--:|---|\n";
  for (std::size_t i = 0; i < changes.size(); ++i) {
    const Change& change = *changes[i];
    const std::string row =
        fmt::format("| {} | {} | {} | {} | {}{} |\n", markdown_code(change.name.substr(0, 500)),
                    time_text(change.before), time_text(change.after), change_text(change),
                    change.fails() ? "**" + outcome_text(change) + "**" : outcome_text(change),
                    change.error.empty() ? "" : ": " + markdown_code(change.error.substr(0, 500)));
    if (table.size() + row.size() > max_markdown_table_bytes) {
      return table + fmt::format("\n{} more are not shown.\n", changes.size() - i);
    }
    table += row;
  }
  return table;
}

}  // namespace

const char* to_string(Outcome outcome) { return outcome_words.at(static_cast<int>(outcome)); }

std::string render_text(const Comparison& comparison) {
  std::string text = fmt::format("hardware  {}\n", printable(comparison.hardware));
  if (!comparison.old_label.empty()) text += "old       " + printable(comparison.old_label) + "\n";
  if (!comparison.new_label.empty()) text += "new       " + printable(comparison.new_label) + "\n";
  for (const std::string& note : comparison.notes) text += "note      " + printable(note) + "\n";
  constexpr std::string_view row = "{:<21} {:>16} {:>16} {:>8}  {}\n";
  text += "\n" + fmt::format(row, "outcome", "old", "new", "change", "benchmark");
  for (const Change& change : in_order(comparison.changes)) {
    text += fmt::format(row, outcome_text(change), time_text(change.before),
                        time_text(change.after), change_text(change),
                        printable(change.name + (change.error.empty() ? "" : ": " + change.error)));
  }
  if (const auto lines = acceptance_lines(comparison); !lines.empty()) {
    text += fmt::format("\n{}\n", how_to_accept(comparison));
    for (const std::string& line : lines) text += "  " + line + "\n";
  }
  return text + fmt::format("\n{}: {}\n", verdicts.at(comparison.exit_code()), summary(comparison));
}

std::string render_markdown(const Comparison& comparison) {
  std::string text = fmt::format("### Performance: {}\n\n{}\n\n- Hardware: {}\n",
                                 verdicts.at(comparison.exit_code()), summary(comparison),
                                 markdown_code(comparison.hardware));
  if (!comparison.old_label.empty()) text += "- Old: " + markdown_code(comparison.old_label) + "\n";
  if (!comparison.new_label.empty()) text += "- New: " + markdown_code(comparison.new_label) + "\n";
  for (const std::string& note : comparison.notes) text += "- Note: " + markdown_code(note) + "\n";

  std::vector<const Change*> notable;
  std::vector<const Change*> others;
  const std::vector<Change> changes = in_order(comparison.changes);
  for (const Change& change : changes) {
    const bool is_notable = !change.peer && change.outcome <= Outcome::faster;
    (is_notable ? notable : others).push_back(&change);
  }
  if (!notable.empty()) text += "\n" + markdown_table(notable);
  if (const auto lines = acceptance_lines(comparison); !lines.empty()) {
    text += fmt::format("\n{} {}\n", how_to_accept(comparison), markdown_code(lines.front()));
  }
  if (!others.empty()) {
    text += fmt::format("\n<details><summary>Other benchmarks ({})</summary>\n\n{}\n</details>\n",
                        others.size(), markdown_table(others));
  }
  return text + "\nTimes are medians, \u00b1 half the range between the quartiles.\n";
}

}  // namespace seamcheck::perf
