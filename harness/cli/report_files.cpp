#include "harness/cli/report_files.hpp"

#include <fmt/core.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <set>

#include "core/error.hpp"
#include "core/files.hpp"
#include "harness/report/report.hpp"

namespace seamcheck::cli {
namespace {

bool is_hdf5(const std::string& path) {
  constexpr std::string_view kSignature = "\x89HDF";
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  std::string start(kSignature.size(), ' ');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == kSignature || path.ends_with(".h5") || path.ends_with(".mat");
}

}  // namespace

void check_report_paths(const ReportFlags& flags) {
  std::set<std::filesystem::path> seen;
  for (const std::string& path : {flags.json, flags.junit, flags.html}) {
    std::error_code ignored;
    if (path == "-" || std::filesystem::is_directory(path, ignored)) {
      throw InvalidInput(fmt::format("a report needs the name of a file, not '{}'", path));
    }
    if (is_hdf5(path)) {
      throw InvalidInput(fmt::format("the report would replace the case file {}", path));
    }
    if (!path.empty() && !seen.insert(std::filesystem::path(path).lexically_normal()).second) {
      throw InvalidInput(fmt::format("two reports would both be written to {}", path));
    }
  }
}

int publish(const Report& report, const ReportFlags& flags) {
  fmt::print("{}", render_text(report));
  std::fflush(stdout);
  int exit_code = report.summary().exit_code();
  using Render = std::string (*)(const Report&);
  for (const auto& [path, render] : {std::pair<std::string, Render>{flags.json, render_json},
                                     {flags.junit, render_junit},
                                     {flags.html, render_html}}) {
    try {
      if (!path.empty()) write_file_atomically(path, render(report));
    } catch (const InvalidInput& error) {
      fmt::print(stderr, "seamcheck: {}\n", error.what());
      if (exit_code == 0) exit_code = 2;
    }
  }
  return exit_code;
}

}  // namespace seamcheck::cli
