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

// Throws InvalidInput if it is missing or malformed.
Manifest read_manifest(const std::filesystem::path& folder);

std::string format_manifest(const Manifest& manifest);

}  // namespace seamcheck::golden
