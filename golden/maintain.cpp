// Verifying and regenerating are one survey of the folder; regenerating then acts on it.
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <set>

#include "core/crash_note.hpp"
#include "core/error.hpp"
#include "core/files.hpp"
#include "golden/difference.hpp"
#include "golden/goldens.hpp"
#include "golden/manifest.hpp"
#include "harness/files/export.hpp"

namespace seamcheck::golden {

using namespace files;

namespace {

namespace fs = std::filesystem;
using Kind = Finding::Kind;

// Makes writers take turns, and readers wait for them, where the file system has locks.
FileDescriptor lock_folder(const fs::path& folder, int mode) {
  FileDescriptor lock(folder, O_RDONLY | O_DIRECTORY);
  if (!lock) throw InvalidInput(folder.string() + ": " + std::strerror(errno));
  flock(lock.get(), mode);
  return lock;
}

struct Survey {
  std::vector<Finding> findings;
  Manifest manifest;                           // As it should be.
  std::map<std::string, std::string> changes;  // The new bytes of the files that need them.
};

std::optional<Finding> inspect(const fs::path& file, const ManifestEntry* listed,
                               const Archive& today) {
  if (!fs::exists(file)) return Finding{.kind = Kind::missing};
  if (listed == nullptr) return Finding{.kind = Kind::missing, .details = {"not in the manifest"}};
  Finding finding{.kind = Kind::damaged};
  try {
    const bool is_whole = checksum(read_file(file)) == listed->checksum &&
                          listed->descriptor == today.attributes.at("descriptor").text;
    finding.details = differences(read_archive(file), today);
    if (is_whole && finding.details.empty()) return std::nullopt;
    if (is_whole) finding.kind = Kind::drifted;
  } catch (const InvalidInput& error) {
    finding.details = {error.what()};
  }
  return finding;
}

// The files that the old manifest lists, and a pending one does not.
std::set<std::string> superseded_files(const fs::path& folder) try {
  std::set<std::string> names;
  const Manifest current = read_manifest(folder);
  for (const auto& [name, entry] : read_manifest_file(folder / kManifestName)) {
    if (!current.contains(name)) names.insert(name);
  }
  return names;
} catch (const InvalidInput&) {
  return {};
}

void find_stale(const fs::path& folder, const Manifest& listed, Survey& survey) {
  std::set<std::string> names;
  for (const auto& [name, entry] : listed) names.insert(name);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.path().extension() == ".h5") names.insert(entry.path().filename().string());
  }
  for (const std::string& name : superseded_files(folder)) names.erase(name);
  for (const std::string& name : names) {
    if (survey.manifest.contains(name)) continue;
    Finding finding{.kind = Kind::stale, .file = name};
    if (listed.contains(name)) {
      finding.descriptor = listed.at(name).descriptor;
    } else {
      finding.details = {"regen did not write it and leaves it alone; move it or remove it"};
    }
    survey.findings.push_back(std::move(finding));
  }
}

Survey survey_folder(const fs::path& folder, const std::vector<Case>& cases) {
  Survey survey;
  Manifest listed;
  try {
    listed = read_manifest(folder);
  } catch (const InvalidInput& error) {
    const Kind kind = fs::exists(folder / kManifestName) ? Kind::damaged : Kind::missing;
    survey.findings.push_back({.kind = kind, .file = kManifestName, .details = {error.what()}});
  }
  for (const Case& c : cases) {
    const std::string name = file_name_of(c);
    const CrashNote note(describe(c));
    const Archive today = export_case(c);
    const ManifestEntry* entry = listed.contains(name) ? &listed.at(name) : nullptr;
    if (std::optional<Finding> finding = inspect(current_path(folder, name), entry, today)) {
      finding->file = name;
      finding->descriptor = describe(c);
      survey.changes[name] = serialize(today);
      survey.manifest[name] = {checksum(survey.changes[name]), finding->descriptor};
      survey.findings.push_back(std::move(*finding));
    } else {
      survey.manifest[name] = listed.at(name);
    }
  }
  find_stale(folder, listed, survey);
  return survey;
}

// May be repeated after a kill at any point, since the manifest moves last.
void move_pending_files(const fs::path& folder) {
  const fs::path pending = folder / kPendingName;
  if (!fs::exists(pending)) return;
  for (const std::string& name : superseded_files(folder)) fs::remove(folder / name);
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(pending), {})) {
    if (file.filename() != kManifestName) fs::rename(file, folder / file.filename());
  }
  if (fs::exists(pending / kManifestName)) {
    fs::rename(pending / kManifestName, folder / kManifestName);
  }
  fs::remove(pending);
}

// A full disk strikes while staging, and so leaves the old set as it was.
void replace_files(const fs::path& folder, const std::map<std::string, std::string>& changes) {
  const fs::path staging = folder / ".staging";
  fs::remove_all(staging);
  try {
    for (const auto& [name, bytes] : changes) {
      if (fs::is_regular_file(folder / name) && read_file(folder / name) == bytes) continue;
      write_file_atomically(staging / name, bytes);
    }
  } catch (const InvalidInput&) {
    fs::remove_all(staging);
    throw;
  }
  if (fs::exists(staging)) fs::rename(staging, folder / kPendingName);
  move_pending_files(folder);
}

}  // namespace

std::string name_of(Finding::Kind kind) {
  return std::array{"missing", "damaged", "stale", "drifted"}.at(static_cast<std::size_t>(kind));
}

std::vector<Finding> verify_goldens(const fs::path& folder, const std::vector<Case>& cases) try {
  const FileDescriptor lock = lock_folder(folder, LOCK_SH);
  return survey_folder(folder, cases).findings;
} catch (const fs::filesystem_error& error) {
  throw InvalidInput(error.what());
}

std::vector<Finding> regenerate_goldens(const fs::path& folder,
                                        const std::vector<Case>& cases) try {
  fs::create_directories(folder);
  const FileDescriptor lock = lock_folder(folder, LOCK_EX);
  move_pending_files(folder);
  Survey survey = survey_folder(folder, cases);
  survey.changes[kManifestName] = format_manifest(survey.manifest);
  replace_files(folder, survey.changes);
  return std::move(survey.findings);
} catch (const fs::filesystem_error& error) {
  throw InvalidInput(error.what());
}

}  // namespace seamcheck::golden
