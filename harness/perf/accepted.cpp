#include "harness/perf/accepted.hpp"

#include <fmt/core.h>
#include <fnmatch.h>

#include <sstream>

#include "harness/perf/json_input.hpp"

namespace seamcheck::perf {
namespace {

bool is_hash(const std::string& text) {
  return text.size() >= 7 && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

}  // namespace

bool Acceptance::covers(const Run& run) const {
  if (commit == run.date || commit == acceptance_key(run)) return true;
  return is_hash(commit) && is_hash(run.commit) &&
         (commit.starts_with(run.commit) || run.commit.starts_with(commit));
}

bool matches(const std::string& pattern, const std::string& name) {
  return pattern == name || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

std::string acceptance_key(const Run& run) {
  // seamcheck_bench says "unknown" outside git, and a line for that would accept every later run.
  const bool is_usable = !run.commit.empty() && run.commit != "unknown" &&
                         run.commit.find_first_of(" \t#") == std::string::npos;
  return is_usable ? run.commit : run.date;
}

std::vector<Acceptance> parse_accepted(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  if (text.find('\0') != std::string_view::npos) throw InvalidInput("it is not text in UTF-8");
  std::vector<Acceptance> accepted;
  std::istringstream lines{std::string(text)};
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    if (line.ends_with('\r')) line.pop_back();
    if (line.find('\r') != std::string::npos)
      throw InvalidInput("its lines must end in LF or CRLF");
    std::istringstream words(line.substr(0, std::min(line.find(" #"), line.find("\t#"))));
    Acceptance acceptance;
    if (!(words >> acceptance.commit) || acceptance.commit.starts_with('#')) continue;
    std::getline(words >> std::ws, acceptance.pattern);
    acceptance.pattern.erase(acceptance.pattern.find_last_not_of(" \t") + 1);
    if (acceptance.pattern.empty()) {
      throw InvalidInput(fmt::format("line {} is not COMMIT BENCHMARK # reason", number));
    }
    accepted.push_back(std::move(acceptance));
  }
  return accepted;
}

std::vector<Acceptance> read_accepted(const std::filesystem::path& history) {
  std::error_code error;
  if (!std::filesystem::is_directory(history, error)) {
    throw InvalidInput(fmt::format("{}: no such history folder. `seamcheck perf add` makes one",
                                   history.string()));
  }
  if (!std::filesystem::exists(history / accepted_file, error) && !error) return {};
  return parse_file(history / accepted_file, parse_accepted);
}

}  // namespace seamcheck::perf
