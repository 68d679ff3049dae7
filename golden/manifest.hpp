// The list of a golden folder's files: a line each, of checksum, name and descriptor.
#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace seamcheck::golden {

inline constexpr const char* kManifestName = "MANIFEST";

struct ManifestEntry {
  std::string checksum;
  std::string descriptor;
};

using Manifest = std::map<std::string, ManifestEntry>;  // By file name.

// New files take effect all at once, when their folder gets this name. They are then moved into
// place one by one, so a writer that is killed may leave some in it.
inline constexpr const char* kPendingName = ".pending";

// Where the file `name` of a golden folder is now.
std::filesystem::path current_path(const std::filesystem::path& folder, const std::string& name);

// Both throw InvalidInput if it is missing or malformed.
Manifest read_manifest(const std::filesystem::path& folder);
Manifest read_manifest_file(const std::filesystem::path& path);

std::string format_manifest(const Manifest& manifest);

}  // namespace seamcheck::golden
