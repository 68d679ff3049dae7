#include "golden/manifest.hpp"

#include <fmt/core.h>

#include "core/error.hpp"
#include "core/files.hpp"
#include "core/text.hpp"

namespace seamcheck::golden {

std::filesystem::path current_path(const std::filesystem::path& folder, const std::string& name) {
  std::error_code ignored;
  const std::filesystem::path pending = folder / kPendingName / name;
  return std::filesystem::exists(pending, ignored) ? pending : folder / name;
}

Manifest read_manifest(const std::filesystem::path& folder) {
  return read_manifest_file(current_path(folder, kManifestName));
}

Manifest read_manifest_file(const std::filesystem::path& path) {
  Manifest manifest;
  for (const std::string& line : split(read_file(path), "\r\n")) {
    if (line.starts_with('#')) continue;
    const std::vector<std::string> fields = split(line, "\t");
    // Stale files are removed by these names, so none may leave the folder.
    if (fields.size() != 3 || !fields[1].ends_with(".h5") ||
        fields[1].find('/') != std::string::npos) {
      throw InvalidInput(fmt::format("{} has a malformed line: {:.80}", path.string(), line));
    }
    manifest[fields[1]] = {.checksum = fields[0], .descriptor = fields[2]};
  }
  return manifest;
}

std::string format_manifest(const Manifest& manifest) {
  std::string text = "# Written by `seamcheck golden regen`: FNV-1a checksum, file, descriptor.\n";
  for (const auto& [name, entry] : manifest) {
    text += fmt::format("{}\t{}\t{}\n", entry.checksum, name, entry.descriptor);
  }
  return text;
}

}  // namespace seamcheck::golden
