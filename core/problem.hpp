#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/layout.hpp"
#include "core/signature.hpp"

namespace seamcheck {

// Everything that an implementation is told, apart from the tensors. Layouts are global.
struct Problem {
  std::string op;
  DType dtype = DType::bf16;
  Layout layout;
  std::optional<Layout> key_layout;
  Sharding sharding;
  Scheme scheme = Scheme::automatic;
  std::map<std::string, Value> parameters;  // Sizes and options; those left out take defaults.
  std::set<std::string> extras;             // Optional tensors that are present.
  bool gradients = false;                   // Forward and backward, in one request.
  bool deterministic = false;               // The caller wants repeats to match bit for bit.
  std::vector<int64_t> ignored_offsets;     // Handed over under bshd and sbhd, to no effect.

  const Signature& signature() const { return signature_of(op); }
  const Layout& keys() const { return key_layout ? *key_layout : layout; }
  const Layout& layout_of(const TensorSpec& spec) const {
    return spec.axis == Axis::key ? keys() : layout;
  }

  Value value(const std::string& name) const;
  int64_t integer(const std::string& name) const;
  double real(const std::string& name) const;
  std::string word(const std::string& name) const;
  bool flag(const std::string& name) const { return integer(name) != 0; }

  // Parses `text` as the size or option `name`. Throws InvalidInput, suggesting a near name.
  void set(const std::string& name, std::string_view text);

  // The tensors of this problem, in the signature's order.
  std::vector<const TensorSpec*> inputs() const;
  std::vector<const TensorSpec*> outputs() const;

  DType dtype_of(const TensorSpec& spec) const;
  std::vector<std::string> dims_of(const TensorSpec& spec) const;  // With any optional one.
  Shape row_shape(const TensorSpec& spec) const;  // The axes after the leading ones.
  Shape whole_shape(const TensorSpec& spec) const;
  Shape shard_shape(const TensorSpec& spec) const;  // On each rank of a valid problem.

  bool operator==(const Problem&) const = default;
};

// Throws InvalidInput if the problem breaks a rule of its layout or its op.
void validate(const Problem& problem);

// Throws InvalidInput for NaN or infinity in a real token, or values that the op forbids.
void validate_values(const Problem& problem, const TensorMap& packed);

// Throws InvalidInput for an option that we do not model, such as dropout; otherwise returns.
void refuse_unmodelled_option(std::string_view name);

// The memory that one case's tensors may take; SEAMCHECK_MAX_MEMORY_GIB or the setter raises it.
int64_t memory_limit();
void set_memory_limit(int64_t bytes);
// Throws InvalidInput if the problem's whole tensors exceed it. Allocates nothing.
void check_memory(const Problem& problem);

}  // namespace seamcheck
