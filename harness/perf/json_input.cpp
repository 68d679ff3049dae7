#include "harness/perf/json_input.hpp"

#include <fmt/core.h>

#include <array>
#include <cctype>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <memory>

#include "core/text.hpp"

namespace seamcheck::perf {
namespace {

// JSON's own escapes are UTF-16 units, so they carry whatever is not ASCII.
void append_unit(std::string& text, unsigned unit) {
  if (unit < 0x80) {
    text += static_cast<char>(unit);
  } else {
    text += fmt::format("\\u{:04x}", unit);
  }
}

// Windows PowerShell writes UTF-16 when it redirects a program's output.
std::string from_utf16(std::string_view bytes, bool big_endian) {
  std::string text;
  for (std::size_t i = 0; i + 1 < bytes.size(); i += 2) {
    const unsigned first = static_cast<unsigned char>(bytes[i]);
    const unsigned second = static_cast<unsigned char>(bytes[i + 1]);
    append_unit(text, big_endian ? first << 8 | second : second << 8 | first);
  }
  return text;
}

// The length of the multi-byte UTF-8 character that opens `text`, or 0.
std::size_t utf8_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const std::size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  if (length > text.size()) return 0;
  for (std::size_t i = 1; i < length; ++i) {
    if ((text[i] & 0xC0) != 0x80) return 0;
  }
  return length;
}

// Copies the string that opens at `at`, and returns the position after it.
std::size_t copy_string(std::string_view text, std::size_t at, std::string& strict) {
  std::size_t copied = at++;
  while (at < text.size() && text[at] != '"') {
    const auto byte = static_cast<unsigned char>(text[at]);
    if (byte < 0x80) {
      at += byte == '\\' ? 2 : 1;
    } else if (const std::size_t length = utf8_length(text.substr(at)); length > 0) {
      at += length;
    } else {
      strict += text.substr(copied, at - copied);
      append_unit(strict, byte);
      copied = ++at;
    }
  }
  strict += text.substr(copied, ++at - copied);
  return at;
}

// The length of the NaN or infinity, with any minus sign, that opens `text`, or 0.
std::size_t non_finite_length(std::string_view text) {
  const std::size_t sign = text[0] == '-' ? 1 : 0;
  std::size_t end = sign;
  while (end < text.size() && end < 10 && std::isalpha(static_cast<unsigned char>(text[end]))) {
    ++end;
  }
  const std::string word = normalized(text.substr(sign, end - sign));
  return word == "nan" || word == "inf" || word == "infinity" ? end : 0;
}

// Rewrites `text` as strict JSON with the same line numbers, and checks its depth.
std::string to_strict_json(std::string_view text) {
  std::string strict;
  strict.reserve(text.size());
  int depth = 0;
  for (std::size_t at = 0; at < text.size();) {
    const char next = text[at];
    if (next == '"') {
      at = copy_string(text, at, strict);
      continue;
    }
    if (next == '-' || next == 'N' || next == 'n' || next == 'I' || next == 'i') {
      if (const std::size_t length = non_finite_length(text.substr(at)); length > 0) {
        strict += "null";
        at += length;
        continue;
      }
    }
    depth += (next == '{' || next == '[') - (next == '}' || next == ']');
    if (depth > max_json_depth) {
      throw InvalidInput(fmt::format("nested more than {} levels deep", max_json_depth));
    }
    strict += next;
    ++at;
  }
  return strict;
}

[[noreturn]] void refuse_size() {
  throw InvalidInput(fmt::format("larger than the limit of {} MiB", max_json_bytes >> 20));
}

}  // namespace

std::string read_json_text(const std::filesystem::path& path) {
  std::error_code no_size;
  if (std::filesystem::file_size(path, no_size) > max_json_bytes && !no_size) refuse_size();
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rb"),
                                                             std::fclose);
  if (!file) throw InvalidInput(std::strerror(errno));
  std::string text;
  std::array<char, 1 << 16> block;
  while (const std::size_t count = std::fread(block.data(), 1, block.size(), file.get())) {
    if (text.size() + count > max_json_bytes) refuse_size();
    text.append(block.data(), count);
  }
  if (std::ferror(file.get())) throw InvalidInput(std::strerror(errno));
  return text;
}

Json parse_json(std::string_view text) {
  std::string transcoded;
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    transcoded = from_utf16(text.substr(2), text[0] == '\xFE');
    text = transcoded;
  } else if (text.starts_with("\xEF\xBB\xBF")) {
    text.remove_prefix(3);
  }
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) throw InvalidInput("the file is empty");
  if (text[first] != '{') {
    throw InvalidInput(
        "not a JSON object. Google Benchmark writes one with --benchmark_out=FILE "
        "--benchmark_out_format=json");
  }
  const std::string strict = to_strict_json(text);
  try {
    return Json::parse(strict);
  } catch (const Json::exception& error) {
    const auto* syntax = dynamic_cast<const Json::parse_error*>(&error);
    if (syntax != nullptr && syntax->byte > strict.size()) {
      throw InvalidInput("the JSON is cut short. Did the program that wrote it finish?");
    }
    const std::string_view message = error.what();  // "[json.exception.ID] reason"
    throw InvalidInput(fmt::format("bad JSON: {}", message.substr(message.find(' ') + 1, 240)));
  }
}

const Json& member(const Json& object, const char* key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

std::optional<double> as_number(const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (!value.is_string()) return std::nullopt;
  const std::string text = normalized(value.get_ref<const std::string&>());
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(number)) {
    return std::nullopt;
  }
  return number;
}

std::string as_text(const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_number_float()) return fmt::format("{}", value.get<double>());  // 2.0 as 2
  return value.is_number() || value.is_boolean() ? value.dump() : "";
}

}  // namespace seamcheck::perf
