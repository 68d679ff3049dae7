#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/problem.hpp"

namespace seamcheck {

// What an implementation declares about its results.
struct Promises {
  bool zero_padding = false;  // Output padding holds each tensor's `padding` value.
  // The type in which ranks merge partial results. A 16-bit type widens the limits with cp.
  DType accumulate = DType::fp32;
  // The types of what must otherwise stay in fp32. The limits allow for a 16-bit one.
  DType score_dtype = DType::fp32;  // Scores of attention or selection, and their gradients.
  DType state_dtype = DType::fp32;  // A recurrent state and its gradient.
  DType sum_dtype = DType::fp32;    // Running sums over tiles of keys or tokens.
};

// One call of an implementation, from a backend or a file, with its shards gathered. Tensors have
// the problem's `whole_shape`. Floats may be stored wider than `dtype_of`; ops that move rows, and
// indices, have exactly that type.
struct Observation {
  Problem problem;
  Promises promises;
  TensorMap inputs;
  // One tensor each, but one a rank where every rank gave its own copy of an unsharded output.
  // Outputs that the implementation did not give are absent.
  std::map<std::string, std::vector<Tensor>> outputs;
};

}  // namespace seamcheck
