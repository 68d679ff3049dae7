#include "harness/perf/history.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "core/error.hpp"
#include "core/files.hpp"
#include "core/text.hpp"
#include "harness/perf/run_file.hpp"

namespace seamcheck::perf {
namespace {

namespace fs = std::filesystem;

std::string folder_name(const std::string& hardware) {
  std::string name;
  for (const char c : normalized(hardware).substr(0, 48)) {
    if ((c >= 'a' && c <= 'z') || (c >= '0' && c <= '9')) {
      name += c;
    } else if (!name.empty() && name.back() != '-') {
      name += '-';
    }
  }
  if (!name.empty() && name.back() != '-') name += '-';
  return name + checksum(hardware).substr(0, 8);
}

// In order of name, without hidden entries such as .git; nothing if there is no such folder.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  if (!fs::is_directory(folder, error)) return entries;
  for (fs::directory_iterator next(folder, error), end; !error && next != end;
       next.increment(error)) {
    if (!next->path().filename().string().starts_with('.')) entries.push_back(next->path());
  }
  if (error) throw InvalidInput(fmt::format("{}: {}", folder.string(), error.message()));
  std::sort(entries.begin(), entries.end());
  return entries;
}

// DATE-ORDER-HASH
std::vector<std::string> name_parts(const fs::path& file) {
  return split(file.stem().string(), "-");
}

std::vector<fs::path> runs_in(const fs::path& folder) {
  std::vector<fs::path> files;
  std::set<std::string> seen;  // two writers may have stored one run under two orders
  for (const fs::path& file : entries_of(folder)) {
    const std::vector<std::string> parts = name_parts(file);
    if (file.extension() != ".json" || parts.size() != 3 || !parts[0].ends_with('Z')) continue;
    if (seen.insert(parts[0] + parts[2]).second) files.push_back(file);
  }
  return files;
}

}  // namespace

StoredRun add_run(const fs::path& history, Run run) {
  std::optional<Conformance> conformance = std::move(run.conformance);
  run.conformance.reset();
  const std::string hash = checksum(serialize_run(run));
  run.conformance = std::move(conformance);
  if (run.date.empty()) run.date = current_date();
  std::string stamp = run.date;
  std::erase_if(stamp, [](char c) { return (c < '0' || c > '9') && c != 'T' && c != 'Z'; });

  const fs::path folder = history / folder_name(run.hardware);
  int order = 0;  // keeps the runs of one second in the order in which they were added
  for (const fs::path& file : runs_in(folder)) {
    const std::vector<std::string> parts = name_parts(file);
    order += parts[0] == stamp;
    if (parts[2] != hash) continue;
    try {
      const Run stored = read_run_file(file);
      if (!run.conformance) return {file, true};
      run.date = stored.date;
    } catch (const InvalidInput&) {
      // The copy is damaged, and writing it again mends it.
    }
    write_file_atomically(file, serialize_run(run));
    return {file, true};
  }
  const fs::path file = folder / fmt::format("{}-{:04}-{}.json", stamp, order, hash);
  write_file_atomically(file, serialize_run(run));
  return {file, false};
}

std::vector<fs::path> run_files(const fs::path& history) {
  std::vector<fs::path> files;
  for (const fs::path& folder : entries_of(history)) {
    const std::vector<fs::path> runs = runs_in(folder);
    files.insert(files.end(), runs.begin(), runs.end());
  }
  return files;
}

std::vector<fs::path> run_files(const fs::path& history, const std::string& hardware) {
  std::vector<fs::path> files = runs_in(history / folder_name(hardware));
  if (files.empty()) {
    throw InvalidInput(fmt::format(
        "{} holds no run on this hardware ({}), and different hardware is never compared",
        history.string(), hardware));
  }
  return files;
}

}  // namespace seamcheck::perf
