#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "cases/case.hpp"

namespace seamcheck {

enum class Tier { smoke, standard, full };
std::string to_string(Tier tier);
Tier parse_tier(std::string_view text);

// The distinct cases of one op. Those that share a reference result are neighbours.
std::vector<Case> generate_matrix(const std::string& op, Tier tier);

struct Selection {
  std::vector<std::string> ops;          // Empty for all.
  Tier tier = Tier::standard;            // Ignored if there are descriptors.
  std::vector<std::string> descriptors;  // Cases to take in place of the matrix.
  std::string where;                     // Keeps the cases that match, as in "format=thd cp=2".
  uint64_t seed = 0;                     // If not 0, replaces each case's seed.
  int shard = 0;                         // Part `shard` of `shards`. Parts 0 and `shards` are one.
  int shards = 1;
};

// Gives an op's cases in a tier.
using MatrixSource = std::function<std::vector<Case>(const std::string& op, Tier tier)>;

// Throws InvalidInput for a bad op, descriptor, pattern or shard.
std::vector<Case> select_cases(const Selection& selection,
                               const MatrixSource& matrix = generate_matrix);

}  // namespace seamcheck
