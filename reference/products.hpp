// The inner loops of the references. Where their operands lie in memory changes no bit.
#pragma once

#include <cstdint>

namespace seamcheck::reference {

// Entry (i, j) is at data[i * row_step + j * column_step].
template <class Entry>
struct Strided {
  Entry* data;
  int64_t rows, columns, row_step, column_step;

  Entry& operator()(int64_t i, int64_t j) const { return data[i * row_step + j * column_step]; }
  Strided transposed() const { return {data, columns, rows, column_step, row_step}; }
};

using Factor = Strided<const double>;

// Doubles in a vector: 8 with AVX-512, and otherwise 4.
int widest_vector();

// sum += A B, where the rows of `sum` have no gaps. Each entry adds its terms in the same order,
// whatever the `lanes`, which are 4 or widest_vector().
void multiply_add(Strided<double> sum, Factor a, Factor b, int lanes = widest_vector());

// Of two vectors with `size` entries. Eigen's keeps too few partial sums to fill the pipeline.
double dot(const double* x, const double* y, int64_t size);

}  // namespace seamcheck::reference
