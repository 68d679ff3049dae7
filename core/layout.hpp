// How sequences lie in a tensor, and how ranks share it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace seamcheck {

enum class Format { bshd, sbhd, thd };
enum class Partition { zigzag, contiguous, striped };

std::vector<std::string> format_names();
std::vector<std::string> partition_names();
std::string to_string(Format format);
std::string to_string(Partition partition);
Format parse_format(std::string_view text);
Partition parse_partition(std::string_view text);

inline constexpr int kMaxRanks = 4096;
inline constexpr int64_t kMaxSequences = int64_t{1} << 24;
inline constexpr int64_t kMaxRows = int64_t{1} << 30;

struct Layout {
  Format format = Format::thd;
  std::vector<int64_t> lengths;  // Real tokens of each sequence.
  std::vector<int64_t> padded;   // Rows of each sequence: all S under bshd and sbhd.
  int64_t tail = 0;              // Under thd, rows past the last sequence.

  int64_t sequences() const { return static_cast<int64_t>(lengths.size()); }
  int64_t batch() const { return format == Format::thd ? 1 : sequences(); }
  int64_t axis_length() const;  // T or S.
  int64_t rows() const { return batch() * axis_length(); }
  int64_t tokens() const;  // Real ones.

  bool operator==(const Layout&) const = default;
};

// Rank number = cp_rank * sp + sp_rank.
struct Sharding {
  int cp = 1;
  int sp = 1;
  Partition partition = Partition::zigzag;

  int ranks() const { return cp * sp; }
  // What each padded length must be a multiple of.
  int64_t length_multiple() const;

  bool operator==(const Sharding&) const = default;
};

// Running sums, from 0: one more than there are lengths.
std::vector<int64_t> offsets_of(const std::vector<int64_t>& lengths);

// The inverse. Throws InvalidInput, naming `what`, unless they start at 0 and never decrease.
std::vector<int64_t> lengths_of(std::string_view what, const std::vector<int64_t>& offsets);

// The least padding that `sharding` accepts: each sequence is rounded up to its multiple, then the
// last is extended until the token axis divides by cp * sp.
Layout padded_layout(Format format, std::vector<int64_t> lengths, const Sharding& sharding);

// Throw InvalidInput, naming the sequence, its length, the multiple and the next valid length.
void validate(const Sharding& sharding);
void validate(const Layout& layout, const Sharding& sharding);

}  // namespace seamcheck
