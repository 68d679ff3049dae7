// Reading words and numbers as people type them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace seamcheck {

// Lower case, without surrounding spaces.
std::string normalized(std::string_view text);

// Splits at any of `separators`, and drops empty parts.
std::vector<std::string> split(std::string_view text, std::string_view separators);

// "Did you mean 'x'?" if a known word is near `word`, else "Known: a, b, c.".
std::string suggestion(std::string_view word, const std::vector<std::string>& known);

// These throw InvalidInput, naming `what`.
std::size_t parse_choice(std::string_view what, std::string_view text,
                         const std::vector<std::string>& choices);
int64_t parse_integer(std::string_view what, std::string_view text);
double parse_real(std::string_view what, std::string_view text);
bool parse_flag(std::string_view what, std::string_view text);

}  // namespace seamcheck
