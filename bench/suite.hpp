// What is timed: cases, written as the matrix writes them, each with a backend and a name.
#pragma once

#include <string>
#include <vector>

#include "cases/case.hpp"

namespace seamcheck::bench {

// The reference has no backward pass apart from its forward pass.
enum class Direction { forward, backward, forward_backward };
std::string to_string(Direction direction);

// Ops bound by memory are set against a plain copy, which needs none of their inputs.
enum class Peers { none, copy, kernels };

struct Configuration {
  std::string backend;  // "cuda", "cpu" or "reference".
  std::string shape;    // The part of the name that fixes the work, with the length.
  Case c;
  Peers peers = Peers::none;

  std::vector<Direction> directions() const;
  // As in "attention/forward/cuda/bf16_h32x8_d128_causal/length:16384".
  std::string name(Direction direction) const;
};

std::vector<Configuration> suite_of(const std::string& backend);

// Throws InvalidInput for a descriptor that cannot be timed.
Configuration configuration_of(const std::string& backend, const std::string& descriptor);

}  // namespace seamcheck::bench
