#include "cases/words.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "core/layout.hpp"
#include "core/text.hpp"

namespace seamcheck::cases {
namespace {

// A line read from a file may bring a byte-order mark, and one from a web page no-break spaces.
std::string with_plain_spaces(std::string text) {
  for (const std::string_view unseen : {"\uFEFF", "\u00A0"}) {
    for (auto at = text.find(unseen); at != std::string::npos; at = text.find(unseen, at)) {
      text.replace(at, unseen.size(), unseen.size(), ' ');
    }
  }
  return text;
}

// The 024 of 1,024. Other groups of three digits cannot be told from a length.
bool looks_like_thousands(const std::string& item) {
  return item.size() == 3 && item[0] == '0' &&
         item.find_first_not_of("0123456789") == std::string::npos;
}

}  // namespace

Words read_words(std::string_view line) {
  std::string text;
  for (const std::string& part : split(with_plain_spaces(normalized(line)), " \t\r\n")) {
    const bool joins = text.empty() || part[0] == '=' || part[0] == ',' || text.back() == '=' ||
                       (text.back() == ',' && part.find('=') == std::string::npos);
    text += (joins ? "" : " ") + part;
  }
  Words words;
  for (const std::string& word : split(text, " ")) {
    const std::size_t equals = word.find('=');
    const bool bare = equals == std::string::npos;
    if (bare && !words.empty()) {
      throw InvalidInput(fmt::format("'{}' is not of the form key=value", word));
    }
    const std::string key = bare ? "op" : word.substr(0, equals);
    if (!words.emplace(key, bare ? word : word.substr(equals + 1)).second) {
      throw InvalidInput(fmt::format("the key '{}' is given twice", key));
    }
  }
  return words;
}

std::string write_lengths(const std::vector<int64_t>& lengths) {
  std::string text;
  for (auto run = lengths.begin(); run != lengths.end();) {
    auto count = std::find_if(run, lengths.end(), [&](int64_t n) { return n != *run; }) - run;
    if (count < 4) count = 1;
    text += (text.empty() ? "" : ",") + std::to_string(*run);
    if (count > 1) text += "x" + std::to_string(count);
    run += count;
  }
  return text;
}

std::vector<int64_t> read_lengths(const std::string& key, const std::string& text) {
  std::vector<int64_t> lengths;
  if (text.find(",,") != std::string::npos) {
    throw InvalidInput(fmt::format("{}={} has an empty entry; write 0 for no tokens", key, text));
  }
  for (const std::string& item : split(text, ",[]()")) {
    if (!lengths.empty() && looks_like_thousands(item)) {
      throw InvalidInput(fmt::format(
          "{} has the entry {}, which is ambiguous, since a comma parts sequences: write 1,024 as "
          "1024 for one sequence, or as 1,24 for two",
          key, item));
    }
    const std::size_t times = item.find('x');
    const int64_t count =
        times == std::string::npos ? 1 : parse_integer("a count in " + key, item.substr(times + 1));
    if (count < 1 || count > kMaxSequences - static_cast<int64_t>(lengths.size())) {
      throw InvalidInput(fmt::format("{} must list from 1 to {} sequences", key, kMaxSequences));
    }
    lengths.insert(lengths.end(), count, parse_integer("each of " + key, item.substr(0, times)));
  }
  return lengths;
}

}  // namespace seamcheck::cases
