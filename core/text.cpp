#include "core/text.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>
#include <optional>

#include "core/error.hpp"

namespace seamcheck {
namespace {

// Edits that turn one word into the other; swapping two neighbours counts as one.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> older(b.size() + 1);
  std::vector<std::size_t> old(b.size() + 1);
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (std::size_t i = 1; i <= a.size(); ++i) {
    older.swap(old);
    old.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({old[j] + 1, row[j - 1] + 1, old[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], older[j - 2] + 1);
      }
    }
  }
  return row.back();
}

template <class Number>
std::optional<Number> read_number(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return value;
}

}  // namespace

std::string normalized(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return "";
  std::string word(text.substr(first, text.find_last_not_of(kSpaces) - first + 1));
  for (char& letter : word) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return word;
}

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find_first_of(separators), text.size());
    if (end > 0) parts.emplace_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

std::string suggestion(std::string_view word, const std::vector<std::string>& known) {
  const std::string wanted = normalized(word.substr(0, 64));
  const std::string* nearest = nullptr;
  std::size_t least = wanted.size() / 3 + 1;
  for (const std::string& candidate : known) {
    const std::size_t distance = edit_distance(wanted, candidate);
    if (distance < least) {
      least = distance;
      nearest = &candidate;
    }
  }
  if (nearest != nullptr) return fmt::format("Did you mean '{}'?", *nearest);
  return fmt::format("Known: {}.", fmt::join(known, ", "));
}

std::size_t parse_choice(std::string_view what, std::string_view text,
                         const std::vector<std::string>& choices) {
  std::string word = normalized(text);
  std::replace(word.begin(), word.end(), '-', '_');
  const auto found = std::find(choices.begin(), choices.end(), word);
  if (found != choices.end()) return found - choices.begin();
  throw InvalidInput(fmt::format("unknown {} '{}'. {}", what, text, suggestion(word, choices)));
}

int64_t parse_integer(std::string_view what, std::string_view text) {
  const std::string word = normalized(text);
  if (const auto integer = read_number<int64_t>(word)) return *integer;
  // MATLAB and JSON writers give whole numbers as 2.0.
  const auto real = read_number<double>(word);
  if (real && std::abs(*real) <= 0x1p53 && *real == std::floor(*real)) {
    return static_cast<int64_t>(*real);
  }
  throw InvalidInput(fmt::format("{} must be a whole number of 64 bits, not '{}'", what, text));
}

double parse_real(std::string_view what, std::string_view text) {
  if (const auto real = read_number<double>(normalized(text))) return *real;
  throw InvalidInput(fmt::format("{} must be a number, not '{}'", what, text));
}

bool parse_flag(std::string_view what, std::string_view text) {
  const std::string word = normalized(text);
  for (const char* yes : {"1", "1.0", "true", "yes", "on"}) {
    if (word == yes) return true;
  }
  for (const char* no : {"0", "0.0", "false", "no", "off"}) {
    if (word == no) return false;
  }
  throw InvalidInput(fmt::format("{} must be 0 or 1, not '{}'", what, text));
}

}  // namespace seamcheck
