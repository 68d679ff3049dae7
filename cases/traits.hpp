// A case as a list of traits that can be changed one at a time: all that a backend may decline it
// for. Its data, its probe and the pattern of its lengths are not among them, and so survive.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cases/case.hpp"

namespace seamcheck::cases {

// Each key is a descriptor's, or refines one after a dot, as "with.h0" and "lens.multiple" do.
using Traits = std::map<std::string, std::string>;

Traits traits_of(const Case& c);

// Throws InvalidInput if there is no such case. An invalid case must go on breaking its own rule.
Case with_traits(const Case& c, const Traits& traits);

// The values of a trait of the lengths, from the least change to the greatest. Others have none.
std::vector<std::string> ladder_of(const std::string& key);

}  // namespace seamcheck::cases
