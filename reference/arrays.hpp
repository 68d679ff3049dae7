// The Eigen types of the references.
#pragma once

#include <Eigen/Core>
#include <limits>

namespace seamcheck::reference {

// As in NumPy, `*` on these is element by element, and matmul() is the matrix product.
using Array = Eigen::Array<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Row = Eigen::Array<double, 1, Eigen::Dynamic>;
using Column = Eigen::ArrayXd;

// On these, `*` is the matrix product.
using Matrix = Eigen::MatrixXd;
using Vector = Eigen::VectorXd;

// Vectors, one a row, and how far off each element may be. Exact ones have no `limit`.
struct Vectors {
  Array value;
  Array limit;
};

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <int kOrder>
using Operand = Eigen::Ref<const Eigen::Array<double, Eigen::Dynamic, Eigen::Dynamic, kOrder>>;

// Eigen's product is slow to compile, so one file instantiates it for all.
template <int kLeftOrder, int kRightOrder>
Array product(const Operand<kLeftOrder>& a, const Operand<kRightOrder>& b);

template <class Left, class Right>
Array matmul(const Left& a, const Right& b) {
  return product<Left::IsRowMajor, Right::IsRowMajor>(a, b);
}

// The Euclidean length of each row.
Column norms(const Operand<Eigen::RowMajor>& x);

}  // namespace seamcheck::reference
