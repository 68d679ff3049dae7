#include <fmt/ranges.h>

#include <algorithm>

#include "cases/case.hpp"
#include "core/error.hpp"
#include "harness/cli/commands.hpp"
#include "reference/placement.hpp"

namespace seamcheck::cli {
namespace {

using reference::Placement;
using reference::RowOrigin;

// Up to this many numbers are spelt out; past it, runs become ranges.
constexpr int64_t kFewRows = 96;

// "0-3 12-15", or "1,3..15" for a run with a step.
std::string as_runs(const std::vector<int64_t>& numbers, bool spelt_out) {
  std::vector<std::string> words;
  for (std::size_t i = 0; i < numbers.size();) {
    const int64_t step = i + 1 < numbers.size() ? numbers[i + 1] - numbers[i] : 1;
    std::size_t end = i + 1;
    while (!spelt_out && end < numbers.size() && numbers[end] - numbers[end - 1] == step) ++end;
    if (end - i < 3) {
      words.push_back(std::to_string(numbers[i++]));
      continue;
    }
    words.push_back(step == 1
                        ? fmt::format("{}-{}", numbers[i], numbers[end - 1])
                        : fmt::format("{},{}..{}", numbers[i], numbers[i + 1], numbers[end - 1]));
    i = end;
  }
  return fmt::format("{}", fmt::join(words, " "));
}

void print_rank(const Placement& placement, const Layout& layout, int rank) {
  const bool spelt_out = layout.rows() <= kFewRows;
  const std::vector<int64_t>& rows = placement.shard_rows(rank);
  std::vector<std::vector<int64_t>> tokens(layout.sequences() + 1);
  std::vector<int64_t> padding(layout.sequences() + 1);
  for (const int64_t row : rows) {
    const RowOrigin& origin = placement.origins()[row];
    if (origin.real) {
      tokens[origin.sequence].push_back(origin.position);
    } else {
      ++padding[origin.sequence];
    }
  }
  fmt::print("\nrank {} holds rows {}\n", rank, as_runs(rows, spelt_out));
  for (int64_t i = 0; i <= layout.sequences(); ++i) {
    if (tokens[i].empty() && padding[i] == 0) continue;
    std::string line = as_runs(tokens[i], spelt_out);
    if (padding[i] > 0) {
      line += fmt::format("{}(+{} padding)", line.empty() ? "" : " ", padding[i]);
    }
    fmt::print("  {:<12} {}\n", i == layout.sequences() ? "tail:" : fmt::format("sequence {}:", i),
               line);
  }
}

// One character a row: its rank, or a dot for padding.
void print_owners(const Placement& placement, const Layout& layout) {
  constexpr std::string_view kRankLetters = "0123456789abcdefghijklmnopqrstuvwxyz";
  std::vector<std::string> lines(layout.sequences() + 1);
  for (const RowOrigin& origin : placement.origins()) {
    if (origin.rank >= std::ssize(kRankLetters) || origin.position >= kFewRows) return;
    lines[origin.sequence] += origin.real ? kRankLetters[origin.rank] : '.';
  }
  fmt::print("\nThe rank of each token (a dot is padding):\n");
  for (int64_t i = 0; i < layout.sequences(); ++i) {
    fmt::print("  {:<12} {}\n", fmt::format("sequence {}:", i), lines[i]);
  }
}

}  // namespace

int layout_command(const LayoutFlags& flags) {
  if (flags.lens.empty()) throw InvalidInput("--lens needs at least one length");
  std::string descriptor =
      fmt::format("partition format={} lens={} tail={} cp={} sp={} partition={}", flags.format,
                  flags.lens, flags.tail, flags.cp, flags.sp, flags.partition);
  if (!flags.padded.empty()) descriptor += " padded=" + flags.padded;
  const Problem problem = parse_case(descriptor).problem;
  check_memory(problem);
  const Layout& layout = problem.layout;
  fmt::print("{}, {}, cp {}, sp {}: lengths {}, padded to {}\n", to_string(layout.format),
             to_string(problem.sharding.partition), flags.cp, flags.sp,
             fmt::join(layout.lengths, ","), fmt::join(layout.padded, ","));
  if (layout.format == Format::thd) {
    fmt::print("cu_seqlens {}, cu_seqlens_padded {}\n", to_string(offsets_of(layout.lengths)),
               to_string(offsets_of(layout.padded)));
  }
  const Placement placement(layout, problem.sharding);
  print_owners(placement, layout);
  for (int rank = 0; rank < problem.sharding.ranks(); ++rank) print_rank(placement, layout, rank);
  return 0;
}

}  // namespace seamcheck::cli
