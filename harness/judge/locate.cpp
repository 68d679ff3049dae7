// Describes where the wrong values lie. A pattern is named only if all wrong rows fit it, and
// enough other rows do not for that to mean something.
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "harness/judge/diagnose.hpp"

namespace seamcheck::judge {
namespace {

using Lines = std::vector<std::string>;

std::string listed(const std::string& noun, const std::set<int64_t>& numbers) {
  return fmt::format("{}{} {}", noun, numbers.size() > 1 ? "s" : "", fmt::join(numbers, ", "));
}

void locate_among_outputs(Lines& lines, const std::vector<OutputErrors>& errors) {
  Lines wrong;
  Lines right;
  bool gradients_only = true;
  for (const OutputErrors& output : errors) {
    (output.failed() ? wrong : right).push_back(output.spec->name);
    if (output.failed() && !output.spec->is_gradient()) gradients_only = false;
  }
  if (right.empty()) return;
  lines.push_back(fmt::format("{}{} wrong; the real rows of {} right",
                              gradients_only ? "in gradients only: " : "", fmt::join(wrong, ", "),
                              fmt::join(right, ", ")));
}

void locate_among_heads(Lines& lines, const OutputErrors& errors) {
  constexpr std::size_t kMostListed = 12;
  std::set<int64_t> heads;
  for (std::size_t cell = 0; cell < errors.ratios.size(); ++cell) {
    if (errors.ratios[cell] > 1) heads.insert(static_cast<int64_t>(cell) % errors.shape.heads);
  }
  if (std::ssize(heads) < errors.shape.heads && heads.size() <= kMostListed) {
    lines.push_back(fmt::format("only in {} of {}", listed("head", heads), errors.shape.heads));
  }
}

class RowLocator {
 public:
  RowLocator(Lines& lines, const Evidence& evidence, const OutputErrors& errors)
      : lines_(lines),
        errors_(errors),
        placement_(evidence.geometry.placement(*errors.spec)),
        layout_(evidence.observation.problem.layout_of(*errors.spec)) {}

  void locate() {
    const bool is_single = errors_.wrong_rows.size() == 1;
    if (is_single) lines_.emplace_back("in a single token");
    if (!is_single) only_in("on", "rank", [](const RowOrigin& o) { return int64_t{o.rank}; });
    if (only("in padding", [](const RowOrigin& o) { return !o.real; })) return;
    if (!is_single && !only_in("in", "sequence", [](const RowOrigin& o) { return o.sequence; })) {
      only("after the first sequence", [](const RowOrigin& o) { return o.sequence > 0; });
    }
    // As far as the usual convolution reaches.
    constexpr int64_t kReach = 3;
    if (only("at the ends of sequences", [&](const RowOrigin& o) { return to_end(o) < kReach; }) ||
        only("at the starts of sequences",
             [](const RowOrigin& o) { return o.position < kReach; }) ||
        only("at the edges of ranks",
             [&](const RowOrigin& o) { return is_near_rank_edge(o, kReach); })) {
      return;
    }
    for (const int64_t tile : {128, 64, 32, 16}) {
      const auto at_edge = [&](const RowOrigin& o) { return (o.position + 1) % tile < 2; };
      if (only(fmt::format("at the edges of chunks of {}", tile), at_edge)) return;
    }
    for (const int64_t tile : {16, 32, 64, 128}) {
      const auto in_last = [&](const RowOrigin& o) { return o.position % tile + to_end(o) < tile; };
      if (only(fmt::format("in the last tile of {} tokens", tile), in_last)) return;
    }
  }

 private:
  // Real tokens after this row.
  int64_t to_end(const RowOrigin& origin) const {
    return origin.real ? layout_.lengths[origin.sequence] - 1 - origin.position : 0;
  }

  bool is_near_rank_edge(const RowOrigin& origin, int64_t reach) const {
    for (int64_t step = -std::min(reach, origin.position); step <= std::min(reach, to_end(origin));
         ++step) {
      const int64_t row = placement_.packed_rows()[origin.packed + step];
      if (placement_.origins()[row].rank != origin.rank) return true;
    }
    return false;
  }

  template <class Fits>
  bool only(const std::string& place, Fits fits) {
    const auto row_fits = [&](int64_t row) { return fits(placement_.origins()[row]); };
    if (!std::ranges::all_of(errors_.wrong_rows, row_fits)) return false;
    const auto fitting = std::ranges::count_if(placement_.packed_rows(), row_fits);
    const double share = static_cast<double>(fitting) / placement_.packed_rows().size();
    constexpr double kChance = 0.1;
    if (std::pow(share, errors_.wrong_rows.size()) > kChance) return false;
    lines_.push_back("only " + place);
    return true;
  }

  template <class Label>
  bool only_in(const std::string& preposition, const std::string& noun, Label label) {
    constexpr std::size_t kMostListed = 4;
    std::set<int64_t> labels;
    for (const int64_t row : errors_.wrong_rows) labels.insert(label(placement_.origins()[row]));
    if (labels.size() > kMostListed) return false;
    return only(preposition + " " + listed(noun, labels),
                [&](const RowOrigin& origin) { return labels.contains(label(origin)); });
  }

  Lines& lines_;
  const OutputErrors& errors_;
  const reference::Placement& placement_;
  const Layout& layout_;
};

}  // namespace

std::vector<std::string> locate(const Evidence& evidence) {
  Lines lines;
  locate_among_outputs(lines, evidence.errors);
  // Later outputs mostly inherit the first one's fault.
  const OutputErrors& first = *std::ranges::find_if(evidence.errors, &OutputErrors::failed);
  Lines own;
  if (first.spec->has_tokens()) RowLocator(own, evidence, first).locate();
  locate_among_heads(own, first);
  // What holds for one output need not hold for the others, nor for the rows that a sample left
  // out.
  const bool are_several = std::ranges::count_if(evidence.errors, &OutputErrors::failed) > 1;
  const bool is_sampled =
      evidence.results.contains(first.spec->name) && evidence.results.at(first.spec->name).rows;
  if (!own.empty()) {
    lines.push_back(fmt::format("{}{}{}", is_sampled ? "among the sampled rows, " : "",
                                are_several ? first.spec->name + " is wrong " : "",
                                fmt::join(own, "; ")));
  }
  if (std::isnan(first.worst.got)) {
    lines.emplace_back("NaN: an element never written, padding that was read, or an overflow");
  }
  return lines;
}

}  // namespace seamcheck::judge
