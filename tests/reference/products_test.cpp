#include "seamcheck/reference/products.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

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

TEST(Products, ABlendGivesTheDotsOfItsResult) {
  for (const int64_t size : {0, 3, 16, 37}) {
    Matrix m(3, size, small_integer);
    double* x = m.entries.data();
    const double *y = x + size + 1, *z = y + size + 1;
    std::vector<double> expected = m.entries;
    double with_z = 0, squares = 0;
    for (int64_t i = 0; i < size; ++i) {
      expected[i] = 2 * x[i] - 3 * y[i];
      with_z += expected[i] * z[i];
      squares += expected[i] * expected[i];
    }
    const Dots dots = blend(x, 2, -3, y, z, size);
    EXPECT_EQ(m.entries, expected);
    EXPECT_EQ(dots.with_z, with_z);
    EXPECT_EQ(dots.with_itself, squares);
    EXPECT_EQ(dot(x, z, size), with_z);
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
}

}  // namespace
}  // namespace seamcheck::reference
