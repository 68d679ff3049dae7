#include "reference/products.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <vector>

#include "reference/gdn_sweep.hpp"

namespace seamcheck::reference {
namespace {

// With a gap after each row.
struct Matrix {
  Matrix(int64_t rows, int64_t columns, double (*entry)(int64_t))
      : rows(rows), columns(columns), entries(rows * (columns + 1)) {
    for (int64_t i = 0; i < std::ssize(entries); ++i) entries[i] = entry(i);
  }
  Strided<double> view() { return {entries.data(), rows, columns, columns + 1, 1}; }
  Factor factor() const { return {entries.data(), rows, columns, columns + 1, 1}; }

  int64_t rows, columns;
  std::vector<double> entries;
};

double small_integer(int64_t i) { return static_cast<double>(i * i % 23 - 11); }
double irrational(int64_t i) { return std::sin(static_cast<double>(i)); }

void expect_exact_product(const Factor& a, const Factor& b) {
  const Matrix before(a.rows, b.columns, small_integer);
  Matrix expected = before;
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t j = 0; j < b.columns; ++j) {
      for (int64_t k = 0; k < b.rows; ++k) expected.view()(i, j) += a(i, k) * b(k, j);
    }
  }
  for (const int lanes : {4, widest_vector()}) {
    Matrix sum = before;
    multiply_add(sum.view(), a, b, lanes);
    EXPECT_EQ(sum.entries, expected.entries)
        << a.rows << " x " << b.rows << " x " << b.columns << " in " << lanes << " lanes";
  }
}

TEST(Products, AreExactOnIntegersAtEveryEdgeOfATile) {
  for (const int64_t m : {0, 1, 6, 13}) {
    for (const int64_t n : {0, 1, 8, 32, 45}) {
      for (const int64_t depth : {0, 1, 128, 261}) {
        expect_exact_product(Matrix(m, depth, small_integer).factor(),
                             Matrix(depth, n, small_integer).factor());
        expect_exact_product(Matrix(depth, m, small_integer).factor().transposed(),
                             Matrix(n, depth, small_integer).factor().transposed());
      }
    }
  }
}

TEST(Products, ADotTakesEveryEntry) {
  for (const int64_t size : {0, 3, 16, 37}) {
    const Matrix m(2, size, small_integer);
    const double *x = m.entries.data(), *y = x + size + 1;
    EXPECT_EQ(dot(x, y, size), std::inner_product(x, x + size, y, 0.0));
  }
}

// The state, and the results of five tokens.
std::pair<Matrix, Matrix> swept(int64_t columns, double (*entry)(int64_t), int lanes) {
  Matrix state(7, columns, entry), results(15, columns, entry);
  const Matrix keys(10, 7, entry), values(5, columns, entry);
  std::vector<SweepToken> tokens;
  for (int64_t t = 0; t < 5; ++t) {
    tokens.push_back({0.75, 0.25, &keys.factor()(t, 0), &keys.factor()(t + 5, 0),
                      &values.factor()(t, 0), &results.view()(t, 0), &results.view()(t + 5, 0),
                      &results.view()(t + 10, 0)});
  }
  sweep(state.view(), tokens, lanes);
  return {state, results};
}

TEST(Products, ASweepWritesNoColumnPastTheLast) {
  for (const int64_t columns : {1, 8, 19}) {
    const auto [state, results] = swept(columns, irrational, widest_vector());
    for (const Matrix& m : {state, results}) {
      for (int64_t last = columns - 1; last < std::ssize(m.entries); last += columns + 1) {
        EXPECT_NE(m.entries[last], irrational(last));
        EXPECT_EQ(m.entries[last + 1], irrational(last + 1));
      }
    }
  }
}

TEST(Products, RoundAlikeInVectorsOfEitherWidth) {
#ifndef __FMA__
  GTEST_SKIP() << "this build fuses multiply-adds in AVX-512 alone";
#endif
  if (widest_vector() == 4) GTEST_SKIP() << "this processor has no AVX-512";
  const Matrix a(13, 261, irrational), b(261, 45, irrational);
  Matrix narrow(13, 45, irrational);
  Matrix wide = narrow;
  multiply_add(narrow.view(), a.factor(), b.factor(), 4);
  multiply_add(wide.view(), a.factor(), b.factor(), widest_vector());
  EXPECT_EQ(wide.entries, narrow.entries);
  EXPECT_EQ(swept(19, irrational, 8).second.entries, swept(19, irrational, 4).second.entries);
}

}  // namespace
}  // namespace seamcheck::reference
