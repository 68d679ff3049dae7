// Reading JSON as benchmark programs really write it, within stated limits.
#pragma once

#include <cstddef>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "core/error.hpp"
#include "core/files.hpp"

namespace seamcheck::perf {

using Json = nlohmann::json;

inline constexpr std::size_t max_json_bytes = std::size_t{256} << 20;
inline constexpr int max_json_depth = 64;

// Takes UTF-8, and reads a bare NaN or Infinity as null. Throws InvalidInput.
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
  const std::string text = read_file(path, max_json_bytes);
  try {
    return parse(text);
  } catch (const InvalidInput& error) {
    throw InvalidInput(path.string() + ": " + error.what());
  }
}

}  // namespace seamcheck::perf
