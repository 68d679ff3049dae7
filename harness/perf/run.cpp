#include "harness/perf/run.hpp"

#include <fmt/chrono.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <ctime>

#include "core/text.hpp"

namespace seamcheck::perf {
namespace {

// Whether Google Benchmark appended this part to say how it measured.
bool describes_method(std::string_view part) {
  constexpr std::array<std::string_view, 7> keys = {"manual_time",    "real_time",  "process_time",
                                                    "repeats",        "iterations", "min_time",
                                                    "min_warmup_time"};
  return std::find(keys.begin(), keys.end(), part.substr(0, part.find(':'))) != keys.end();
}

void append_part(std::string& name, const std::string& part) {
  name += name.empty() ? part : "/" + part;
}

// "length:8192", or the bare "8192" that Google Benchmark's Arg() gives; otherwise 0.
int64_t length_in(std::string_view part, bool bare) {
  constexpr std::string_view key = "length:";
  if (part.starts_with(key)) {
    part.remove_prefix(key.size());
  } else if (!bare) {
    return 0;
  }
  int64_t length = 0;
  const auto parsed = std::from_chars(part.data(), part.data() + part.size(), length);
  return parsed.ptr == part.data() + part.size() ? std::max<int64_t>(length, 0) : 0;
}

std::string format_date(std::time_t seconds) {
  return fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(seconds));
}

}  // namespace

std::string Run::context_value(const std::string& key) const {
  const auto found = context.find(key);
  return found == context.end() ? "" : found->second;
}

NameParts parse_name(std::string_view name) {
  const std::vector<std::string> parts = split(name, "/");
  const bool bare_length = name.find("/length:") == std::string_view::npos;
  NameParts result;
  for (const std::string& part : parts) {
    if (result.op.empty()) {
      result.op = result.work = result.curve = part;
    } else if (part.starts_with("peer:")) {
      result.peer = part.substr(part.find(':') + 1);
    } else if (!describes_method(part)) {
      append_part(result.work, part);
      const int64_t length = result.length == 0 ? length_in(part, bare_length) : 0;
      if (length > 0) {
        result.length = length;
      } else {
        append_part(result.curve, part);
      }
    }
  }
  return result;
}

std::optional<std::string> parse_date(const std::string& text) {
  for (const char* form : {"%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%S", "%Y/%m/%d-%H:%M:%S",
                           "%m/%d/%y %H:%M:%S", "%Y-%m-%d"}) {
    std::tm time{};
    const char* rest = strptime(text.c_str(), form, &time);
    if (rest == nullptr || time.tm_year < 70 || time.tm_year > 8000) continue;
    if (*rest == '.') {
      do ++rest;
      while (*rest >= '0' && *rest <= '9');
    }
    std::tm zone{};
    if (*rest != '\0') rest = strptime(rest, " %z", &zone);
    if (rest != nullptr && *rest == '\0') return format_date(timegm(&time) - zone.tm_gmtoff);
  }
  return std::nullopt;
}

std::string current_date() { return format_date(std::time(nullptr)); }

}  // namespace seamcheck::perf
