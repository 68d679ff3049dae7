// The syntax of descriptors and patterns. Both readers throw InvalidInput.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace seamcheck::cases {

using Words = std::map<std::string, std::string>;

// Splits "roll lens=7, 11 CP = 2". A first word without a key is the op.
Words read_words(std::string_view line);

// Four or more equal lengths are written as 7x100.
std::string write_lengths(const std::vector<int64_t>& lengths);
std::vector<int64_t> read_lengths(const std::string& key, const std::string& text);

}  // namespace seamcheck::cases
