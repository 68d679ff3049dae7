#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/problem.hpp"

namespace seamcheck {

// What input padding holds. Ops that move rows ignore this: their padding is marked, and judged.
enum class Poison { nan, large, zero };

// How tensors lie in memory.
enum class Memory {
  dense,
  strided,    // With gaps between heads, rows and batch rows.
  fused,      // Inputs of one axis and type interleave by token, as after a fused projection.
  broadcast,  // All tokens share one row of each incoming gradient, as after a sum over tokens.
};

// A check that takes further calls of the backend.
enum class Probe {
  none,
  isolation,  // Changing the other sequences leaves one sequence's results alone.
  causality,  // Changing later tokens leaves earlier outputs alone.
  repeat,     // After a call on other data, the same call gives the same result.
  history,    // Earlier calls of the same shapes, with other options or offsets, leave no trace.
  split,      // Two calls that are joined by the state give what one call gives.
};

// A problem, its data and the way it is put to a backend.
struct Case {
  Problem problem;
  std::string data = "normal";  // One of the op's fills.
  uint64_t seed = 0;
  Poison poison = Poison::nan;
  Memory memory = Memory::dense;
  Probe probe = Probe::none;
  int64_t sample = 0;  // If positive, the rows at the edges and this many others are judged.
  bool expect_refusal = false;
  std::set<std::string> fitted;  // The keys that fitting changed. No descriptor holds this.

  bool operator==(const Case&) const = default;
};

// One line that fixes a case and its data on every machine, such as
// "roll format=thd lens=7,11 padded=8,12 cp=2". Most keys at their defaults are left out.
std::string describe(const Case& c);

// Throws InvalidInput for a malformed line, and for an invalid case without expect=refuse.
Case parse_case(std::string_view descriptor);

// Keys with the values that a case must have, such as "gdn format=thd cp=2|4". Defaults count.
class Pattern {
 public:
  // Throws InvalidInput for an unknown key or a malformed value.
  explicit Pattern(std::string_view text);

  bool matches(const Case& c) const;

 private:
  std::map<std::string, std::vector<std::string>> wanted_;
};

// Equal for cases that have the same packed inputs and the same reference result.
std::string reference_key(const Case& c);

}  // namespace seamcheck
