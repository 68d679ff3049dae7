#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace seamcheck {

// Throws InvalidInput with the path and the system's reason.
std::string read_file(const std::filesystem::path& path);

// A reader sees the old content or the new, whatever happens to the writer. Makes missing folders.
// Throws InvalidInput with the path and the system's reason.
void write_file_atomically(const std::filesystem::path& path, std::string_view content);

}  // namespace seamcheck
