// The rules that every op shares. Each op's own are in ops/.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdlib>

#include "core/error.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"

namespace seamcheck {
namespace {

constexpr double kGiB = 0x1p30;
constexpr double kDefaultMemoryGiB = 16;
constexpr int64_t kMaxSize = int64_t{1} << 24;

std::atomic<int64_t> chosen_memory_limit{0};

void validate_row_sizes(const Problem& problem) {
  const Signature& signature = problem.signature();
  for (const auto* list : {&signature.inputs, &signature.outputs}) {
    for (const TensorSpec& spec : *list) {
      if (element_count(problem.row_shape(spec)) <= kMaxSize) continue;
      throw InvalidInput(fmt::format("a row of {} has shape {}, more than the limit of {} elements",
                                     spec.name, to_string(problem.row_shape(spec)), kMaxSize));
    }
  }
}

void validate_parameters(const Problem& problem) {
  // Parsing them again applies each one's rule to values that a program set directly.
  Problem parsed{.op = problem.op};
  for (const auto& [name, value] : problem.parameters) parsed.set(name, to_string(value));
  validate_row_sizes(problem);
}

void validate_extras(const Problem& problem) {
  const Signature& signature = problem.signature();
  for (const std::string& name : problem.extras) {
    const TensorSpec* spec = signature.input(name);
    if (spec == nullptr) spec = signature.output(name);
    if (spec == nullptr || !spec->optional) {
      throw InvalidInput(fmt::format("{} has no optional tensor '{}'", problem.op, name));
    }
    if (spec->is_gradient() && !problem.gradients) {
      throw InvalidInput(fmt::format("{} is read only for gradients; add grad=1", name));
    }
  }
  if (problem.gradients && !signature.has_gradients()) {
    throw InvalidInput(fmt::format("{} has no gradients", problem.op));
  }
}

void validate_key_layout(const Problem& problem) {
  if (!problem.signature().has_key_layout) {
    throw InvalidInput(fmt::format("the keys of {} cannot have lengths of their own", problem.op));
  }
  if (problem.sharding.ranks() > 1 && problem.keys() != problem.layout) {
    throw InvalidInput("keys may have lengths of their own only when cp and sp are 1");
  }
  validate(problem.keys(), problem.sharding);
  if (problem.keys().sequences() != problem.layout.sequences() ||
      problem.keys().format != problem.layout.format) {
    throw InvalidInput(fmt::format("there are {} sequences of queries in {} but {} of keys in {}",
                                   problem.layout.sequences(), to_string(problem.layout.format),
                                   problem.keys().sequences(), to_string(problem.keys().format)));
  }
}

std::string place_of(const Problem& problem, const TensorSpec& spec, int64_t index) {
  if (!spec.has_tokens()) return fmt::format("element {}", index);
  const std::vector<int64_t> starts = offsets_of(problem.layout_of(spec).lengths);
  const int64_t row = index / element_count(problem.row_shape(spec));
  const auto sequence = std::upper_bound(starts.begin(), starts.end(), row) - starts.begin() - 1;
  return fmt::format("position {} of sequence {}, a real token", row - starts[sequence], sequence);
}

void require_finite(const Problem& problem, const TensorSpec& spec, const Tensor& tensor) {
  std::array<double, 1024> batch{};
  for (int64_t start = 0; start < tensor.size(); start += batch.size()) {
    const int64_t count = std::min<int64_t>(batch.size(), tensor.size() - start);
    load(tensor.dtype(), tensor.data() + start * size_of(tensor.dtype()), count, batch.data());
    for (int64_t i = 0; i < count; ++i) {
      if (std::isfinite(batch[i])) continue;
      throw InvalidInput(fmt::format(
          "input {} is {} at {}. Inputs must be finite: the fault lies before this op{}", spec.name,
          batch[i], place_of(problem, spec, start + i),
          spec.has_tokens() ? ", or this row is padding and the real lengths should say so" : ""));
    }
  }
}

}  // namespace

void validate(const Problem& problem) {
  const Signature& signature = problem.signature();
  validate(problem.layout, problem.sharding);
  if (problem.key_layout) validate_key_layout(problem);
  if (!signature.moves_rows && !is_float(problem.dtype)) {
    throw InvalidInput(fmt::format("{} computes in floating point, so dtype cannot be {}",
                                   problem.op, to_string(problem.dtype)));
  }
  if (problem.scheme != Scheme::automatic &&
      std::count(signature.schemes.begin(), signature.schemes.end(), problem.scheme) == 0) {
    throw InvalidInput(fmt::format("{} has no scheme '{}'", problem.op, to_string(problem.scheme)));
  }
  validate_parameters(problem);
  validate_extras(problem);
  if (signature.validate != nullptr) signature.validate(problem);
}

void validate_values(const Problem& problem, const TensorMap& packed) {
  const Signature& signature = problem.signature();
  if (signature.moves_rows) return;
  for (const TensorSpec* spec : problem.inputs()) {
    require_finite(problem, *spec, packed.at(spec->name));
  }
  if (signature.validate_values != nullptr) signature.validate_values(problem, packed);
}

void refuse_unmodelled_option(std::string_view name) {
  const std::string word = normalized(name);
  for (const char* feature : {"softcap", "soft_cap", "sink"}) {
    if (word.find(feature) == std::string::npos) continue;
    throw InvalidInput(fmt::format(
        "'{}' is not modelled here; attention and qsa_attention take the option softcap and the "
        "input sinks, under those names",
        name));
  }
  for (const char* feature : {"dropout", "bias", "fp8", "descale", "alibi", "attn_mask"}) {
    if (word.find(feature) == std::string::npos) continue;
    throw InvalidInput(fmt::format(
        "'{}' is not modelled, so a result that depends on it cannot be judged; run without it and "
        "leave it out",
        name));
  }
}

int64_t memory_limit() {
  if (chosen_memory_limit > 0) return chosen_memory_limit;
  const char* text = std::getenv("SEAMCHECK_MAX_MEMORY_GIB");
  const double limit =
      text != nullptr ? parse_real("SEAMCHECK_MAX_MEMORY_GIB", text) : kDefaultMemoryGiB;
  if (!(limit > 0)) throw InvalidInput("SEAMCHECK_MAX_MEMORY_GIB must be positive");
  return static_cast<int64_t>(std::min(limit, 0x1p30) * kGiB);
}

void set_memory_limit(int64_t bytes) { chosen_memory_limit = bytes; }

void check_memory(const Problem& problem) {
  validate_row_sizes(problem);  // A case that is meant to be invalid has not been through this.
  constexpr double kBookkeepingPerRow = 64;
  const int64_t rows = std::max(problem.layout.rows(), problem.keys().rows());
  // Every rank describes every sequence, even one of which it holds nothing.
  constexpr double kBookkeepingPerPiece = 192;
  const int64_t pieces = problem.layout.sequences() * problem.sharding.ranks();
  double bytes = kBookkeepingPerRow * static_cast<double>(rows) +
                 kBookkeepingPerPiece * static_cast<double>(pieces);
  for (const auto& specs : {problem.inputs(), problem.outputs()}) {
    for (const TensorSpec* spec : specs) {
      const int copies = spec->is_sharded() ? 1 : problem.sharding.ranks();
      bytes += static_cast<double>(element_count(problem.whole_shape(*spec))) *
               static_cast<double>(size_of(problem.dtype_of(*spec)) * copies);
    }
  }
  if (bytes <= static_cast<double>(memory_limit())) return;
  throw InvalidInput(fmt::format(
      "the tensors and the ranks' tables would take {:.1f} GiB, more than the limit of {:.3g} GiB; "
      "--max-memory raises it",
      bytes / kGiB, static_cast<double>(memory_limit()) / kGiB));
}

}  // namespace seamcheck
