// fp32 tiles and their products: the CPU's counterpart of shared memory and tensor cores.
#pragma once

#include <cstddef>
#include <cstdint>

#include "optimized/cpu/lanes.hpp"

namespace seamcheck::optimized::cpu {

// Borrowed and row-major. Each row has room for whole lanes; what lies past `columns` is arbitrary
// and never reaches a real column.
struct Matrix {
  float* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix slice(int64_t first_row, int64_t count) const {
    return {(*this)[first_row], count, columns, stride};
  }
  Matrix top(int64_t count) const { return slice(0, count); }
  Matrix corner(int64_t row_count, int64_t column_count) const {
    return {data, row_count, column_count, stride};
  }
};

// The left factor of a product is read an element at a time, so transposing it is free.
struct LeftFactor {
  LeftFactor(const Matrix& matrix) : data(matrix.data), row_step(matrix.stride) {}
  LeftFactor(const float* first, int64_t between_rows, int64_t between_columns)
      : data(first), row_step(between_rows), column_step(between_columns) {}

  const float* data;
  int64_t row_step;
  int64_t column_step = 1;
};

inline LeftFactor transposed(const Matrix& matrix) { return {matrix.data, 1, matrix.stride}; }

// c = factor a b, and c += factor a b. The shape of `c` and the rows of `b` give the sizes. Every
// element is summed in the same order, so equal rows give equal results wherever they lie.
void multiply(const Matrix& c, const LeftFactor& a, const Matrix& b, float factor = 1);
void multiply_add(const Matrix& c, const LeftFactor& a, const Matrix& b, float factor = 1);

void clear(const Matrix& matrix);
void set_scaled(const Matrix& to, float factor, const Matrix& from);
// Row i of `to` becomes factors[i] times row i of `from`, which may be `to`.
void scale_rows(const Matrix& to, const float* factors, const Matrix& from);
// to *= factors, element by element.
void multiply_elements(const Matrix& to, const Matrix& factors);
// Writes the transpose into the corner of `room`, and returns that corner.
Matrix transpose(const Matrix& room, const Matrix& from);

// Uninitialised memory from a pool that each thread keeps, so that a small call allocates nothing.
// Scratches nest like a stack, and give their memory back when they end.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T>
  T* array(int64_t count) {
    return static_cast<T*>(take(whole_lanes(count) * sizeof(T)));
  }
  Matrix matrix(int64_t rows, int64_t columns);

 private:
  struct Pool;

  void* take(std::size_t bytes);

  Pool* pool_;
  std::size_t first_block_;
};

}  // namespace seamcheck::optimized::cpu
