#include "core/layout.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "core/error.hpp"
#include "core/text.hpp"

namespace seamcheck {
namespace {

int64_t sum(const std::vector<int64_t>& values) {
  return std::accumulate(values.begin(), values.end(), int64_t{0});
}

int64_t round_up(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

void validate_lengths(const std::vector<int64_t>& lengths) {
  if (lengths.empty()) throw InvalidInput("there is no sequence; give at least one length");
  if (static_cast<int64_t>(lengths.size()) > kMaxSequences) {
    throw InvalidInput(
        fmt::format("{} sequences are more than the limit of {}", lengths.size(), kMaxSequences));
  }
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    if (lengths[i] >= 0 && lengths[i] <= kMaxRows) continue;
    throw InvalidInput(
        fmt::format("sequence {} has length {}; it must be from 0 to {}", i, lengths[i], kMaxRows));
  }
}

void validate_shape(const Layout& layout) {
  validate_lengths(layout.lengths);
  if (layout.padded.size() != layout.lengths.size()) {
    throw InvalidInput(fmt::format("there are {} real lengths but {} padded ones",
                                   layout.lengths.size(), layout.padded.size()));
  }
  validate_lengths(layout.padded);
  const bool batched = layout.format != Format::thd;
  if (layout.tail < 0 || layout.tail > kMaxRows || (batched && layout.tail != 0)) {
    throw InvalidInput(fmt::format("{} tail rows are not possible under {}", layout.tail,
                                   to_string(layout.format)));
  }
  for (int64_t i = 0; i < layout.sequences(); ++i) {
    if (layout.lengths[i] > layout.padded[i]) {
      throw InvalidInput(fmt::format("sequence {} has {} real tokens but a padded length of {}", i,
                                     layout.lengths[i], layout.padded[i]));
    }
    if (batched && layout.padded[i] != layout.padded[0]) {
      throw InvalidInput(fmt::format("under {} every padded length is S, but there are {} and {}",
                                     to_string(layout.format), layout.padded[0], layout.padded[i]));
    }
  }
  if (layout.rows() > kMaxRows) {
    throw InvalidInput(
        fmt::format("{} rows are more than the limit of {}", layout.rows(), kMaxRows));
  }
}

[[noreturn]] void refuse_length(const std::string& subject, int64_t length, const std::string& rule,
                                int64_t multiple, int64_t step) {
  throw InvalidInput(
      fmt::format("{} has length {}, but {} needs a multiple of {}; the next valid length is {}",
                  subject, length, rule, multiple, round_up(length, step)));
}

}  // namespace

std::vector<std::string> format_names() { return {"bshd", "sbhd", "thd"}; }
std::vector<std::string> partition_names() { return {"zigzag", "contiguous", "striped"}; }

std::string to_string(Format format) { return format_names()[static_cast<int>(format)]; }
std::string to_string(Partition partition) {
  return partition_names()[static_cast<int>(partition)];
}
Format parse_format(std::string_view text) {
  return static_cast<Format>(parse_choice("format", text, format_names()));
}
Partition parse_partition(std::string_view text) {
  return static_cast<Partition>(parse_choice("partition", text, partition_names()));
}

int64_t Layout::axis_length() const {
  if (format == Format::thd) return sum(padded) + tail;
  return padded.empty() ? 0 : padded[0];
}

int64_t Layout::tokens() const { return sum(lengths); }

int64_t Sharding::length_multiple() const {
  if (cp == 1 || partition == Partition::contiguous) return 1;
  return partition == Partition::zigzag ? 2 * cp : cp;
}

std::vector<int64_t> offsets_of(const std::vector<int64_t>& lengths) {
  std::vector<int64_t> offsets(lengths.size() + 1, 0);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

std::vector<int64_t> lengths_of(std::string_view what, const std::vector<int64_t>& offsets) {
  if (offsets.empty()) throw InvalidInput(fmt::format("{} is empty; offsets start with 0", what));
  if (offsets[0] != 0) {
    throw InvalidInput(fmt::format(
        "{} starts with {}, not 0; if it holds lengths, give their running sum from 0 instead",
        what, offsets[0]));
  }
  std::vector<int64_t> lengths;
  for (std::size_t i = 1; i < offsets.size(); ++i) {
    if (offsets[i] < offsets[i - 1]) {
      throw InvalidInput(fmt::format(
          "{} falls from {} to {} at index {}; offsets are running sums of lengths and never fall",
          what, offsets[i - 1], offsets[i], i));
    }
    lengths.push_back(offsets[i] - offsets[i - 1]);
  }
  return lengths;
}

Layout padded_layout(Format format, std::vector<int64_t> lengths, const Sharding& sharding) {
  validate(sharding);
  validate_lengths(lengths);
  const int64_t multiple = sharding.length_multiple();
  const int64_t axis_multiple = std::lcm<int64_t>(multiple, sharding.ranks());
  Layout layout{.format = format, .lengths = std::move(lengths)};
  if (format == Format::thd) {
    for (const int64_t length : layout.lengths) layout.padded.push_back(round_up(length, multiple));
    layout.padded.back() += round_up(layout.axis_length(), axis_multiple) - layout.axis_length();
  } else {
    const int64_t longest = *std::max_element(layout.lengths.begin(), layout.lengths.end());
    layout.padded.assign(layout.lengths.size(), round_up(longest, axis_multiple));
  }
  return layout;
}

void validate(const Sharding& sharding) {
  if (sharding.cp >= 1 && sharding.sp >= 1 && int64_t{sharding.cp} * sharding.sp <= kMaxRanks)
    return;
  throw InvalidInput(fmt::format("cp={} and sp={} must be at least 1, and give at most {} ranks",
                                 sharding.cp, sharding.sp, kMaxRanks));
}

void validate(const Layout& layout, const Sharding& sharding) {
  validate(sharding);
  validate_shape(layout);
  const int64_t multiple = sharding.length_multiple();
  std::string rule = fmt::format("{} over cp={}", to_string(sharding.partition), sharding.cp);
  for (int64_t i = 0; i < layout.sequences(); ++i) {
    if (layout.padded[i] % multiple == 0) continue;
    refuse_length(fmt::format("sequence {}, padding included,", i), layout.padded[i], rule,
                  multiple, multiple);
  }
  if (layout.tail % multiple != 0) {
    refuse_length("the tail after the last sequence", layout.tail, rule, multiple, multiple);
  }
  if (layout.axis_length() % sharding.ranks() != 0) {
    if (sharding.sp > 1) rule += fmt::format(" and sp={}", sharding.sp);
    refuse_length(layout.format == Format::thd ? "the pack of sequences" : "every sequence",
                  layout.axis_length(), rule, sharding.ranks(),
                  std::lcm<int64_t>(multiple, sharding.ranks()));
  }
}

}  // namespace seamcheck
