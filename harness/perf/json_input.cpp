#include "harness/perf/json_input.hpp"

#include <fmt/core.h>

#include <cctype>
#include <charconv>
#include <cmath>

#include "core/text.hpp"

namespace seamcheck::perf {
namespace {

// The length of the NaN or infinity, with any minus sign, that opens `text`, or 0.
std::size_t non_finite_length(std::string_view text) {
  const std::size_t sign = text[0] == '-' ? 1 : 0;
  if (text.substr(sign, 1).find_first_of("NnIi") != 0) return 0;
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
    std::size_t end = at + 1;
    if (next == '"') {
      while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
      ++end;
    } else if (const std::size_t length = non_finite_length(text.substr(at)); length > 0) {
      strict += "null";
      at += length;
      continue;
    }
    depth += (next == '{' || next == '[') - (next == '}' || next == ']');
    if (depth > max_json_depth) {
      throw InvalidInput(fmt::format("nested more than {} levels deep", max_json_depth));
    }
    strict += text.substr(at, end - at);
    at = end;
  }
  return strict;
}

}  // namespace

Json parse_json(std::string_view text) {
  const std::string strict = to_strict_json(text);
  try {
    return Json::parse(strict);
  } catch (const Json::exception& error) {
    if (normalized(text).empty()) throw InvalidInput("the file is empty");
    if (text.find('\0') != std::string_view::npos) {
      throw InvalidInput(
          "it is not UTF-8 text; save it as UTF-8 (the > of Windows PowerShell writes UTF-16)");
    }
    if (text.find('{') == std::string_view::npos) {
      throw InvalidInput(
          "not a JSON object. Google Benchmark writes one with --benchmark_out=FILE "
          "--benchmark_out_format=json");
    }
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
