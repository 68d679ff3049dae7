// Small problems and inputs for the references' tests.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "reference/reference.hpp"

namespace seamcheck::reference {

// `words` is an op and its settings, as in "gdn k=4 l2norm=1 dtype=bf16 +h0 +gradients". The
// dtype is fp64 unless given.
Problem make_problem(const std::string& words, const std::vector<int64_t>& lengths);

// Valid packed inputs.
TensorMap random_inputs(const Problem& problem, uint64_t seed = 0);

Tensor doubles(const std::vector<double>& values);
Tensor scaled(const Tensor& tensor, double factor);

// Entries `begin` to `end` of the first axis.
Tensor slice(const Tensor& tensor, int64_t begin, int64_t end);

// The greatest error over its limit. NaN counts as infinite.
double worst_ratio(const Expected& expected, const Tensor& got);

// Every op that does arithmetic, at small sizes, with its options in use.
const std::vector<std::string>& arithmetic_ops();

}  // namespace seamcheck::reference
