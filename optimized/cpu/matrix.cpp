#include "optimized/cpu/matrix.hpp"

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

namespace seamcheck::optimized::cpu {
namespace {

// 6 rows of 2 vectors fill 12 of the 16 registers, and leave room for the operands.
constexpr int kPatchRows = 6;

struct Product {
  Matrix c;
  LeftFactor a;
  Matrix b;
  float factor;
  bool add;
};

template <int Rows, int Vectors>
void multiply_patch(const Product& product, int64_t row, int64_t column) {
  const auto [c, a, b, factor, add] = product;
  Lanes sums[Rows][Vectors] = {};
  const float* left = a.data + row * a.row_step;
  const float* right = b.data + column;
  for (int64_t inner = 0; inner < b.rows; ++inner, left += a.column_step, right += b.stride) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 2
      for (int j = 0; j < Vectors; ++j) {
        sums[i][j] += left[i * a.row_step] * lanes_at(right + j * kLanes);
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 2
    for (int j = 0; j < Vectors; ++j) {
      float* to = c[row + i] + column + j * kLanes;
      put(to, factor * sums[i][j] + (add ? lanes_at(to) : Lanes{}));
    }
  }
}

template <int Vectors>
void multiply_panel(const Product& product, int64_t column) {
  const int64_t rows = product.c.rows;
  int64_t row = 0;
  for (; row + kPatchRows <= rows; row += kPatchRows) {
    multiply_patch<kPatchRows, Vectors>(product, row, column);
  }
  if (rows - row >= 4) {
    multiply_patch<4, Vectors>(product, row, column);
    row += 4;
  }
  if (rows - row >= 2) {
    multiply_patch<2, Vectors>(product, row, column);
    row += 2;
  }
  if (row < rows) multiply_patch<1, Vectors>(product, row, column);
}

void compute(const Product& product) {
  int64_t column = 0;
  for (; column + kLanes < product.c.columns; column += 2 * kLanes) {
    multiply_panel<2>(product, column);
  }
  if (column < product.c.columns) multiply_panel<1>(product, column);
}

constexpr std::align_val_t kCacheLine{64};
constexpr std::size_t kLargestKeptBlock = std::size_t{4} << 20;

struct Release {
  void operator()(void* memory) const { ::operator delete(memory, kCacheLine); }
};

struct Block {
  std::unique_ptr<void, Release> memory;
  std::size_t bytes = 0;
};

}  // namespace

void multiply(const Matrix& c, const LeftFactor& a, const Matrix& b, float factor) {
  compute({c, a, b, factor, false});
}

void multiply_add(const Matrix& c, const LeftFactor& a, const Matrix& b, float factor) {
  compute({c, a, b, factor, true});
}

void clear(const Matrix& matrix) { std::fill_n(matrix.data, matrix.rows * matrix.stride, 0.0F); }

void set_scaled(const Matrix& to, float factor, const Matrix& from) {
  for (int64_t i = 0; i < to.rows; ++i) set_scaled(to[i], factor, from[i], to.columns);
}

void scale_rows(const Matrix& to, const float* factors, const Matrix& from) {
  for (int64_t i = 0; i < to.rows; ++i) set_scaled(to[i], factors[i], from[i], to.columns);
}

void multiply_elements(const Matrix& to, const Matrix& factors) {
  for (int64_t i = 0; i < to.rows; ++i) {
    for (int64_t j = 0; j < to.columns; j += kLanes) {
      put(to[i] + j, lanes_at(to[i] + j) * lanes_at(factors[i] + j));
    }
  }
}

Matrix transpose(const Matrix& room, const Matrix& from) {
  const Matrix to = room.corner(from.columns, from.rows);
  for (int64_t first = 0; first < from.rows; first += kLanes) {
    // The lanes past the last row repeat it, which keeps them finite.
    const float* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      rows[lane] = from[std::min(first + lane, from.rows - 1)];
    for (int64_t column = 0; column < to.rows; ++column) {
      Lanes lanes{};
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = rows[lane][column];
      put(to[column] + first, lanes);
    }
  }
  return to;
}

struct Scratch::Pool {
  std::vector<Block> blocks;
  std::size_t used = 0;
};

Scratch::Scratch() {
  thread_local Pool pool;
  pool_ = &pool;
  first_block_ = pool.used;
}

Scratch::~Scratch() {
  while (pool_->used > first_block_) {
    Block& block = pool_->blocks[--pool_->used];
    if (block.bytes > kLargestKeptBlock) block = {};
  }
}

void* Scratch::take(std::size_t bytes) {
  if (pool_->used == pool_->blocks.size()) pool_->blocks.emplace_back();
  Block& block = pool_->blocks[pool_->used++];
  if (block.bytes < bytes) {
    block.memory.reset(::operator new(bytes, kCacheLine));
    block.bytes = bytes;
  }
  return block.memory.get();
}

Matrix Scratch::matrix(int64_t rows, int64_t columns) {
  int64_t stride = whole_lanes(columns);
  // Rows a large power of two apart would crowd into a few sets of the cache.
  if (stride % 128 == 0) stride += 16;
  return {array<float>(rows * stride), rows, columns, stride};
}

}  // namespace seamcheck::optimized::cpu
