#include "harness/judge/known.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <sstream>

#include "cases/words.hpp"
#include "core/error.hpp"
#include "core/files.hpp"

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
      if (cases::read_words(pattern).empty()) continue;
      const std::string reason = trimmed(line.substr(std::min(hash + 1, line.size())));
      lines_.push_back({line, reason, whole_descriptor(pattern), Pattern(pattern)});
    } catch (const InvalidInput& error) {
      throw InvalidInput(fmt::format("{}, line {}: {}", path.string(), number, error.what()));
    }
  }
}

void KnownFailures::review(const Case& c, Verdict& verdict) {
  const bool failed = verdict.failed();
  for (Line& line : lines_) {
    if (line.descriptor.empty() ? !line.pattern.matches(c) : line.descriptor != verdict.descriptor)
      continue;
    line.met_pass |= verdict.status == Status::pass;
    line.met_failure |= failed;
    if (!verdict.failed()) continue;
    verdict.status = Status::known;
    verdict.reason = line.reason.empty() ? line.text : line.reason;
  }
}

std::vector<std::string> KnownFailures::stale_lines() const {
  std::vector<std::string> stale;
  for (const Line& line : lines_) {
    if (line.met_pass && !line.met_failure) stale.push_back(line.text);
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
