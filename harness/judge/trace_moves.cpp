#include <fmt/core.h>

#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "harness/judge/diagnose.hpp"

namespace seamcheck::judge {
namespace {

constexpr std::size_t kMostLines = 6;

// Finds a row of the input by its content.
class Sources {
 public:
  Sources(const Evidence& evidence, const TensorSpec& input, int64_t row_size)
      : evidence_(evidence), input_(input), row_size_(row_size) {
    const Tensor& tensor = evidence.observation.inputs.at(input.name);
    for (int64_t row = 0; row < tensor.size() / row_size; ++row) {
      const auto [entry, is_new] = rows_.emplace(content(tensor, row), row);
      if (!is_new) entry->second = kAmbiguous;
    }
  }

  std::string name(const Tensor& tensor, int64_t row) const {
    const auto found = rows_.find(content(tensor, row));
    if (found == rows_.end() || found->second == kAmbiguous) {
      return fmt::format("the value {}{}", tensor.get(row * row_size_),
                         row_size_ > 1 ? ", ..." : "");
    }
    const RowOrigin origin = evidence_.geometry.origin(input_, found->second);
    if (origin.sequence == evidence_.observation.problem.layout.sequences()) {
      return fmt::format("row {} of the tail", origin.position);
    }
    return fmt::format("{} {} of sequence {}", origin.real ? "token" : "padding row",
                       origin.position, origin.sequence);
  }

 private:
  static constexpr int64_t kAmbiguous = -1;

  std::string_view content(const Tensor& tensor, int64_t row) const {
    const auto bytes = static_cast<std::size_t>(row_size_ * size_of(tensor.dtype()));
    return {reinterpret_cast<const char*>(tensor.data()) + row * bytes, bytes};
  }

  const Evidence& evidence_;
  const TensorSpec& input_;
  int64_t row_size_;
  std::unordered_map<std::string_view, int64_t> rows_;
};

}  // namespace

std::vector<std::string> trace_moves(const Evidence& evidence) {
  const OutputErrors& errors = *std::ranges::find_if(evidence.errors, &OutputErrors::failed);
  const TensorSpec& spec = *errors.spec;
  const reference::Expected* expected =
      spec.comparison == Comparison::exact ? &evidence.results.at(spec.name) : nullptr;
  if (expected == nullptr || expected->rows) return {};
  const std::vector<const TensorSpec*> inputs = evidence.observation.problem.inputs();
  const Sources sources(evidence, spec.is_gradient() ? *inputs.back() : *inputs.front(),
                        errors.shape.row_size());
  const Tensor& got = evidence.observation.outputs.at(spec.name)[errors.worst.copy];
  std::vector<std::string> lines;
  for (const int64_t row : errors.wrong_rows) {
    if (lines.size() == kMostLines) break;
    const RowOrigin origin = evidence.geometry.origin(spec, row);
    lines.push_back(fmt::format("rank {}, row {} holds {}; expected {}",
                                spec.whole ? errors.worst.copy : origin.rank,
                                spec.whole ? row : origin.local_row, sources.name(got, row),
                                sources.name(expected->value, origin.packed)));
  }
  return lines;
}

}  // namespace seamcheck::judge
