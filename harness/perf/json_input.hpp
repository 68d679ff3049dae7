// Reading JSON as benchmark programs and shells really write it, within stated limits.
#pragma once

#include <cstddef>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "core/error.hpp"

namespace seamcheck::perf {

using Json = nlohmann::json;

inline constexpr std::size_t max_json_bytes = std::size_t{256} << 20;
inline constexpr int max_json_depth = 64;

// Also takes a pipe. Throws InvalidInput past max_json_bytes; the message leaves out the path.
std::string read_json_text(const std::filesystem::path& path);

// Takes UTF-8 or UTF-16 with a byte-order mark, and reads a bare NaN or Infinity as null. Bytes
// that are not UTF-8 are taken as Latin-1. Throws InvalidInput.
Json parse_json(std::string_view text);

// An absent member reads as null, as does any member of something that is not an object.
const Json& member(const Json& object, const char* key);

// A finite number, which may be written as a string.
std::optional<double> as_number(const Json& value);

// A string, a number or a boolean as text; otherwise empty.
std::string as_text(const Json& value);

// Applies `parse` to a file's text, and puts the path in front of any complaint.
template <typename Parse>
auto parse_file(const std::filesystem::path& path, const Parse& parse) {
  try {
    return parse(read_json_text(path));
  } catch (const InvalidInput& error) {
    throw InvalidInput(path.string() + ": " + error.what());
  }
}

}  // namespace seamcheck::perf
