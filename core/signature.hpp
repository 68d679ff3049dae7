// An op's signature is data, so sharding, poisoning, file I/O, comparing and shrinking are written
// once for all ops.
#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/tensor.hpp"

namespace seamcheck {

struct Problem;

// What a tensor's leading axes run over.
enum class Axis {
  query,     // Tokens: [T], [B, S] or [S, B].
  key,       // The same, by the keys' layout.
  sequence,  // [N]
  block,     // [NB]: the complete blocks of `block_size` tokens, in sequence order.
  shared,    // Nothing: a weight.
  rank,      // [1] on each rank, [ranks] when gathered.
};

// The element type that a backend receives.
enum class Storage {
  data,   // The case's dtype.
  wide,   // fp32, or fp64 in an fp64 case.
  index,  // int32.
  total,  // As `wide` for floats, int64 for integers.
};

enum class Comparison {
  exact,
  element,    // Each element against its own limit.
  row_rms,    // The RMS error over the last axis against one limit.
  selection,  // A set of ids, where any choice among ties is right.
  rank_sum,   // The sum of a rank's own rows of `sum_of`.
};

// What a tensor means, where implementations differ in how they encode it.
enum class Role { other, log_sum_exp, log_decay, write_strength, loss };

// A last axis that a tensor has only with an option, as "g_per=channel", or with an optional input.
struct OptionalDim {
  std::string name;
  std::string when;
};

struct TensorSpec {
  std::string name;
  Axis axis = Axis::query;
  // After the leading axes: a size or an integer option, a number, or the likes of "w-1" and "r/2".
  std::vector<std::string> dims;
  OptionalDim optional_dim;
  Storage storage = Storage::data;
  Comparison comparison = Comparison::element;
  Role role = Role::other;  // A gradient has that of its tensor.
  std::string gradient_of;
  std::string sum_of;
  bool optional = false;         // Present only if the problem lists it in `extras`.
  bool whole = false;            // Has token axes, yet every rank holds all of it.
  bool linear = false;           // An input that the outputs merely scale with.
  bool feeds_reference = false;  // An output on whose value the other outputs are judged.
  double padding = 0;            // What an output's padding rows hold, where zeros are promised.
  bool has_heads = false;  // Whether `dims` starts with a count of heads. Registering sets it.

  bool has_tokens() const { return axis == Axis::query || axis == Axis::key; }
  bool is_sharded() const { return has_tokens() && !whole; }
  bool is_gradient() const { return !gradient_of.empty(); }
};

// One entry of `dims`, which is parameter / divisor + offset.
struct Dim {
  explicit Dim(std::string_view text);

  std::string parameter;  // Empty for a number.
  int64_t divisor = 1;
  int64_t offset = 0;
};

using Value = std::variant<int64_t, double, std::string>;
std::string to_string(const Value& value);

struct ParameterSpec {
  enum class Kind {
    size,  // A tensor dimension. Files imply it by their shapes.
    integer,
    flag,    // 0 or 1.
    real,    // Finite.
    number,  // An integer or a real, kept as given.
    word,    // One of `choices`.
  };

  std::string name;
  Kind kind = Kind::integer;
  Value fallback;
  Value (*derive)(const Problem&) = nullptr;  // Replaces `fallback` if it depends on others.
  int64_t minimum = std::numeric_limits<int64_t>::min();
  std::vector<std::string> choices;
  bool counts_heads = false;
  // Whether an implementation must be told this option to get the problem right. Null for always.
  bool (*is_needed)(const Problem&) = nullptr;

  Value default_for(const Problem& problem) const {
    return derive != nullptr ? derive(problem) : fallback;
  }
  // Throws InvalidInput.
  Value parse(std::string_view text) const;
};

// How ranks exchange data. It never changes the result, so a backend with one way may ignore it.
enum class Scheme { automatic, ring, all_gather, all_to_all, state_passing };
std::string to_string(Scheme scheme);
Scheme parse_scheme(std::string_view text);

struct Signature {
  std::string name;
  std::vector<ParameterSpec> parameters;
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
  std::vector<Scheme> schemes;  // Besides `automatic`.
  std::string key_heads;        // The size that all-to-all deals out among the ranks.

  // The op moves rows bit for bit: it takes any dtype, defines its padding rows too, and in a file
  // its tensors may have any trailing axes, which count as one.
  bool moves_rows = false;
  bool has_key_layout = false;  // Keys may have lengths of their own.
  // The input and the output that let a second call go on with a sequence, if there are any.
  std::string first_state, last_state;

  // Rules on sizes and options, and on the values of packed inputs. They throw InvalidInput.
  void (*validate)(const Problem&) = nullptr;
  void (*validate_values)(const Problem&, const TensorMap& packed) = nullptr;
  // Whether no forward output depends on a later token.
  bool (*is_causal)(const Problem&) = nullptr;

  // Null if there is none.
  const ParameterSpec* parameter(std::string_view parameter_name) const;
  const TensorSpec* input(std::string_view tensor_name) const;
  const TensorSpec* output(std::string_view tensor_name) const;

  bool has_gradients() const;
};

const std::deque<Signature>& signatures();

// Part of register_op(), in cases/registry.hpp.
void add_signature(Signature op);

// Throws InvalidInput, suggesting the nearest name.
const Signature& signature_of(std::string_view op);

}  // namespace seamcheck
