#include "harness/judge/known.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <sstream>

#include "cases/words.hpp"
#include "core/error.hpp"
#include "core/files.hpp"
#include "core/text.hpp"

namespace seamcheck {
namespace {

std::string trimmed(const std::string& text) {
  const std::size_t first = text.find_first_not_of(" \t\r");
  return first == std::string::npos
             ? ""
             : text.substr(first, text.find_last_not_of(" \t\r") - first + 1);
}

std::vector<std::string> lines_of(const std::filesystem::path& path) {
  std::istringstream text(read_file(path));
  std::vector<std::string> lines;
  for (std::string line; std::getline(text, line);) lines.push_back(trimmed(line));
  return lines;
}

// The case's one spelling, if the pattern leaves out only what a descriptor does.
std::string whole_descriptor(const std::string& pattern) {
  try {
    const std::string descriptor = describe(parse_case(pattern));
    return cases::read_words(descriptor) == cases::read_words(pattern) ? descriptor : "";
  } catch (const InvalidInput&) {
    return "";
  }
}

bool is_about_models(const cases::Words& words) {
  if (!words.contains("way") && !(words.contains("op") && words.at("op") == kModelOp)) return false;
  const std::vector<std::string> keys = {"op", "way", "name", "dtype"};
  for (const auto& [key, values] : words) parse_choice("key of a model check", key, keys);
  return true;
}

}  // namespace

KnownFailures::KnownFailures(const std::filesystem::path& path) {
  if (path.empty()) return;
  int number = 0;
  for (const std::string& line : lines_of(path)) {
    ++number;
    const std::size_t hash = std::min(line.find('#'), line.size());
    const std::string pattern = line.substr(0, hash);
    try {
      if (line.find('\0') != std::string::npos) throw InvalidInput("this is not text in UTF-8");
      // An empty pattern would match every case.
      const cases::Words words = cases::read_words(pattern);
      if (words.empty()) continue;
      const std::string reason = trimmed(line.substr(std::min(hash + 1, line.size())));
      lines_.push_back(is_about_models(words)
                           ? Line{.text = line, .reason = reason, .model = words}
                           : Line{line, reason, whole_descriptor(pattern), Pattern(pattern)});
    } catch (const InvalidInput& error) {
      throw InvalidInput(fmt::format("{}, line {}: {}", path.string(), number, error.what()));
    }
  }
}

void KnownFailures::Line::meet(Verdict& verdict, bool failed) {
  met_pass |= verdict.status == Status::pass;
  met_failure |= failed;
  if (!verdict.failed()) return;
  verdict.status = Status::known;
  verdict.reason = reason.empty() ? text : reason;
}

void KnownFailures::review(const Case& c, Verdict& verdict) {
  const bool failed = verdict.failed();
  for (Line& line : lines_) {
    if (!line.pattern) continue;
    if (line.descriptor.empty() ? line.pattern->matches(c) : line.descriptor == verdict.descriptor)
      line.meet(verdict, failed);
  }
}

void KnownFailures::review_model(Verdict& verdict) {
  const bool failed = verdict.failed();
  const cases::Words words = cases::read_words(verdict.descriptor);
  const auto holds = [&](const auto& wanted) {
    return std::ranges::count(split(wanted.second, "|"), words.at(wanted.first)) > 0;
  };
  for (Line& line : lines_) {
    if (!line.pattern && std::ranges::all_of(line.model, holds)) line.meet(verdict, failed);
  }
}

std::vector<std::string> KnownFailures::stale_lines(const std::vector<Case>& not_run) const {
  std::vector<std::string> stale;
  for (const Line& line : lines_) {
    const auto may_fail = [&](const Case& c) {
      return line.descriptor.empty() && line.pattern && line.pattern->matches(c);
    };
    if (line.met_pass && !line.met_failure && std::ranges::none_of(not_run, may_fail)) {
      stale.push_back(line.text);
    }
  }
  return stale;
}

void update_known_failures(const std::filesystem::path& path, Report& report) {
  std::string text;
  for (const std::string& line :
       std::filesystem::exists(path) ? lines_of(path) : std::vector<std::string>{}) {
    if (std::ranges::count(report.stale_known, line) == 0) text += line + "\n";
  }
  for (Verdict& verdict : report.verdicts) {
    if (!verdict.failed()) continue;
    verdict.reason = verdict.kind();
    verdict.status = Status::known;
    text += fmt::format("{}  # {}\n", verdict.descriptor, verdict.reason);
  }
  write_file_atomically(path, text);
  report.stale_known.clear();
}

}  // namespace seamcheck
