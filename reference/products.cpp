// Eigen fixes its vectors when it is compiled, and a build must run on any node of a cluster. So
// the matrix product is ours, and is compiled for each width.
#include "reference/products.hpp"

#include <algorithm>
#include <cstring>

namespace seamcheck::reference {
namespace {

// A tile of sums fills the registers, and a panel of B the first cache.
constexpr int kTileRows = 6;
constexpr int kPanelDepth = 128;

template <int kLanes>
struct Panel {
  using Vector [[gnu::vector_size(kLanes * sizeof(double))]] = double;
  static constexpr int kVectors = kLanes / 2;
  static constexpr int kWidth = kVectors * kLanes;

  int64_t first_row, first_column;
  int64_t depth, width;
  alignas(64) double entries[kPanelDepth][kWidth];

  [[gnu::always_inline]] Panel(const Factor& b, int64_t row, int64_t column)
      : first_row(row),
        first_column(column),
        depth(std::min<int64_t>(kPanelDepth, b.rows - row)),
        width(std::min<int64_t>(kWidth, b.columns - column)) {
    for (int64_t k = 0; k < depth; ++k) {
      if (width == kWidth && b.column_step == 1) {
        std::memcpy(entries[k], &b(row + k, column), sizeof entries[k]);
        continue;
      }
      for (int j = 0; j < kWidth; ++j) entries[k][j] = j < width ? b(row + k, column + j) : 0;
    }
  }

  // Rows past the end repeat the last, and are dropped.
  [[gnu::always_inline]] void add_tile(const Strided<double>& sum, const Factor& a,
                                       int64_t row) const {
    const int64_t rows = std::min<int64_t>(kTileRows, a.rows - row);
    Vector tile[kTileRows][kVectors] = {};
    for (int64_t k = 0; k < depth; ++k) {
      for (int i = 0; i < kTileRows; ++i) {
        const double factor = a(row + std::min<int64_t>(i, rows - 1), first_row + k);
        for (int v = 0; v < kVectors; ++v) {
          Vector terms;
          std::memcpy(&terms, &entries[k][v * kLanes], sizeof terms);
          tile[i][v] += factor * terms;
        }
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        if (i >= rows || v * kLanes >= width) continue;
        add(&sum(row + i, first_column + v * kLanes), tile[i][v], width - v * kLanes);
      }
    }
  }

  [[gnu::always_inline]] static void add(double* to, const Vector& terms, int64_t count) {
    if (count >= kLanes) {
      Vector sums;
      std::memcpy(&sums, to, sizeof sums);
      sums += terms;
      std::memcpy(to, &sums, sizeof sums);
      return;
    }
    double last[kLanes];
    std::memcpy(last, &terms, sizeof last);
    for (int64_t j = 0; j < count; ++j) to[j] += last[j];
  }
};

template <int kLanes>
[[gnu::always_inline]] inline void by_panels(Strided<double> sum, Factor a, Factor b) {
  for (int64_t k = 0; k < b.rows; k += kPanelDepth) {
    for (int64_t column = 0; column < b.columns; column += Panel<kLanes>::kWidth) {
      const Panel<kLanes> panel(b, k, column);
      for (int64_t row = 0; row < a.rows; row += kTileRows) panel.add_tile(sum, a, row);
    }
  }
}

#ifdef __x86_64__
[[gnu::target("avx512f")]] void with_avx512(Strided<double> sum, Factor a, Factor b) {
  by_panels<8>(sum, a, b);
}
#endif

using Quad = Panel<4>::Vector;
constexpr int64_t kQuadsAtOnce = 4;

// Copies, since Clang would take a pointer to a vector as aligned.
void add_products(Quad& sums, const double* x, const double* y) {
  Quad a, b;
  std::memcpy(&a, x, sizeof a);
  std::memcpy(&b, y, sizeof b);
  sums += a * b;
}

double total(const Quad (&sums)[kQuadsAtOnce]) {
  const Quad sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

}  // namespace

int widest_vector() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return 8;
#endif
  return 4;
}

void multiply_add(Strided<double> sum, Factor a, Factor b, [[maybe_unused]] int lanes) {
#ifdef __x86_64__
  if (lanes == 8) return with_avx512(sum, a, b);
#endif
  by_panels<4>(sum, a, b);
}

double dot(const double* x, const double* y, int64_t size) {
  Quad sums[kQuadsAtOnce] = {};
  int64_t i = 0;
  while (i + 4 * kQuadsAtOnce <= size) {
    for (int part = 0; part < kQuadsAtOnce; ++part, i += 4) add_products(sums[part], x + i, y + i);
  }
  double sum = total(sums);
  for (; i < size; ++i) sum += x[i] * y[i];
  return sum;
}

}  // namespace seamcheck::reference
