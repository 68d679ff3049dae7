// Small tensors for the kernels, beside float64 copies for naive loops.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <functional>
#include <memory>
#include <random>
#include <vector>

#include "optimized/kernels.hpp"

namespace seamcheck::optimized {

// [tokens, heads, dim]. It starts as NaN.
struct Array {
  Array(int token_count, int head_count, int size)
      : tokens(token_count), heads(head_count), dim(size), values(tokens * heads * dim, NAN) {}

  double& operator()(int token, int head, int i = 0) {
    return values[(token * heads + head) * dim + i];
  }

  // An fp32 copy of the values as they now are; read_back() fetches what a kernel made of it.
  View view() {
    floats.assign(values.begin(), values.end());
    return {floats.data(), DType::fp32, 1, tokens, heads, dim, 0, heads * dim, dim};
  }
  Array& read_back() {
    values.assign(floats.begin(), floats.end());
    return *this;
  }

  int tokens, heads, dim;
  std::vector<double> values;
  std::vector<float> floats;
};

inline Array random_array(int tokens, int heads, int dim, float low = -1, float high = 1) {
  static std::mt19937 generator;
  Array array(tokens, heads, dim);
  for (double& value : array.values) value = std::uniform_real_distribution(low, high)(generator);
  return array;
}

inline Table<Piece> table_of(const Piece& piece) { return {&piece, &piece, 1, piece.rows}; }
inline Piece whole(int length) { return {.rows = length, .length = length}; }

template <class Arguments>
void launch(const Kernel<Arguments>& kernel, const Arguments& args) {
  Context sizing;
  kernel(args, sizing);
  std::vector<unsigned char> memory(sizing.peak() + Context::kAlignment, 0xFF);
  void* start = memory.data();
  std::size_t room = memory.size();
  Context context(std::align(Context::kAlignment, sizing.peak(), start, room), sizing.peak(),
                  nullptr);
  kernel(args, context);
}

inline void expect_close(Array& got, const Array& expected) {
  got.read_back();
  for (std::size_t i = 0; i < expected.values.size(); ++i) {
    if (got.values[i] == expected.values[i]) continue;
    ASSERT_NEAR(got.values[i], expected.values[i], 2e-5) << "element " << i;
  }
}

inline double inner(const Array& a, const Array& b) {
  double sum = 0;
  for (std::size_t i = 0; i < a.values.size(); ++i) sum += a.values[i] * b.values[i];
  return sum;
}

// Compares the gradient with a finite difference of `loss` along a random direction.
inline void expect_gradient(Array& gradient, Array& input, const std::function<double()>& loss) {
  constexpr double kStep = 1e-8;
  const Array direction = random_array(input.tokens, input.heads, input.dim);
  const std::vector<double> original = input.values;
  const double before = loss();
  for (std::size_t i = 0; i < original.size(); ++i) input.values[i] += kStep * direction.values[i];
  const double slope = (loss() - before) / kStep;
  input.values = original;
  gradient.read_back();
  EXPECT_NEAR(inner(gradient, direction), slope,
              1e-4 * std::sqrt(inner(gradient, gradient)) + 1e-5);
}

}  // namespace seamcheck::optimized
