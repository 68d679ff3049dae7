// The Eigen types of the references. Matrix products go to products.hpp.
#pragma once

#include <Eigen/Core>
#include <cmath>
#include <span>

namespace seamcheck::reference {

// Element by element; a row for each token.
using Array = Eigen::Array<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Row = Eigen::Array<double, 1, Eigen::Dynamic>;
using Column = Eigen::ArrayXd;

using Block = Eigen::Ref<Array>;
using ConstBlock = Eigen::Ref<const Array>;

void add_product(Block sum, const ConstBlock& a, const ConstBlock& b);         // sum += A B
Array transpose_times(const ConstBlock& a, const ConstBlock& b);               // A^T B
void times_transpose(Block result, const ConstBlock& a, const ConstBlock& b);  // A B^T

inline Eigen::Map<Row> as_row(std::span<double> values) {
  return {values.data(), static_cast<Eigen::Index>(values.size())};
}

template <class Values>
double rms(const Values& values) {
  return std::sqrt(values.array().square().mean());
}

}  // namespace seamcheck::reference
