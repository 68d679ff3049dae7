#include "harness/report/report_files.hpp"

#include <fmt/core.h>
#include <fnmatch.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <set>
#include <sstream>

#include "core/error.hpp"
#include "core/files.hpp"
#include "harness/report/report.hpp"

namespace seamcheck {

namespace fs = std::filesystem;

namespace {

// Of the reports that were removed, so that a private one is not followed by a public one.
std::map<std::string, fs::perms>& former_permissions() {
  static std::map<std::string, fs::perms> permissions;
  return permissions;
}

bool starts_as(const std::string& path, std::string_view mark) {
  std::string start(1024, ' ');
  start.resize(
      std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start)).gcount());
  std::istringstream lines(start);
  std::string joined;
  for (std::string line; std::getline(lines >> std::ws, line);) joined += line;
  return fnmatch(fmt::format("{}*", mark).c_str(), joined.c_str(), 0) == 0;
}

void write_report(const std::string& path, std::string_view content) {
  if (const auto former = former_permissions().find(path); former != former_permissions().end()) {
    std::error_code ignored;
    write_file_atomically(path, "");
    fs::permissions(path, former->second, ignored);
  }
  write_file_atomically(path, content);
}

}  // namespace

void claim_output(const std::string& path, std::string_view mark, bool force) {
  std::error_code error;
  if (path == "-" || fs::is_directory(path, error)) {
    throw InvalidInput(fmt::format("a report needs the name of a file, not '{}'", path));
  }
  // A log that the shell has opened is appended to.
  if (!fs::is_regular_file(path, error) || names_a_descriptor(path)) return;
  if (!force && fs::file_size(path, error) != 0 && !starts_as(path, mark)) {
    throw InvalidInput(
        fmt::format("{} exists, and is no report of this kind; --force replaces it", path));
  }
  former_permissions()[path] = fs::status(path, error).permissions();
  if (!fs::remove(fs::canonical(path, error), error) && error) {
    throw InvalidInput(fmt::format("cannot replace {}: {}", path, error.message()));
  }
}

void claim_reports(const ReportFlags& flags) {
  std::set<fs::path> seen;
  std::optional<InvalidInput> refusal;
  for (const auto& [path, mark] :
       {std::pair{flags.json, R"({"seamcheck_report")"},
        {flags.junit, R"(<?xml *?><testsuites name="seamcheck")"},
        {flags.html, "<!DOCTYPE html>*<title>Seamcheck report</title>"}}) {
    if (path.empty()) continue;
    try {
      claim_output(path, mark, flags.force);
      if (!seen.insert(fs::path(path).lexically_normal()).second) {
        throw InvalidInput(fmt::format("two reports would both be written to {}", path));
      }
    } catch (const InvalidInput& error) {
      refusal = error;  // The other reports must still go.
    }
  }
  if (refusal) throw InvalidInput(*refusal);
}

int write_reports(const Report& report, const ReportFlags& flags) {
  int exit_code = report.summary().exit_code();
  using Render = std::string (*)(const Report&);
  for (const auto& [path, render] : {std::pair<std::string, Render>{flags.json, render_json},
                                     {flags.junit, render_junit},
                                     {flags.html, render_html}}) {
    try {
      if (!path.empty()) write_report(path, render(report));
    } catch (const InvalidInput& error) {
      fmt::print(stderr, "seamcheck: {}\n", error.what());
      if (exit_code == 0) exit_code = 2;
    }
  }
  return exit_code;
}

int publish(const Report& report, const ReportFlags& flags) {
  fmt::print("{}", render_text(report));
  std::fflush(stdout);
  return write_reports(report, flags);
}

}  // namespace seamcheck
