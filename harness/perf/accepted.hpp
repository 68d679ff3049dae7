// A history's accepted.txt: the slowdowns and removals that are meant.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "harness/perf/run.hpp"

namespace seamcheck::perf {

inline constexpr const char* accepted_file = "accepted.txt";

// One line: COMMIT PATTERN # reason
struct Acceptance {
  std::string commit;  // or the date of a run
  std::string pattern;

  bool covers(const Run& run) const;
};

// Whether `pattern` is the name itself, or gives it with `*` standing for any text.
bool matches(const std::string& pattern, const std::string& name);

// The word by which a line names this run: its commit, or else its date.
std::string acceptance_key(const Run& run);

// These throw InvalidInput. A history without the file has accepted nothing.
std::vector<Acceptance> parse_accepted(std::string_view text);
std::vector<Acceptance> read_accepted(const std::filesystem::path& history);

}  // namespace seamcheck::perf
