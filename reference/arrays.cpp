#include "reference/arrays.hpp"

namespace seamcheck::reference {

using Eigen::ColMajor;
using Eigen::RowMajor;

template <int kLeftOrder, int kRightOrder>
Array product(const Operand<kLeftOrder>& a, const Operand<kRightOrder>& b) {
  Array result(a.rows(), b.cols());
  result.matrix().noalias() = a.matrix() * b.matrix();
  return result;
}

template Array product<RowMajor, RowMajor>(const Operand<RowMajor>&, const Operand<RowMajor>&);
template Array product<RowMajor, ColMajor>(const Operand<RowMajor>&, const Operand<ColMajor>&);
template Array product<ColMajor, RowMajor>(const Operand<ColMajor>&, const Operand<RowMajor>&);

Column norms(const Operand<RowMajor>& x) { return x.square().rowwise().sum().sqrt(); }

}  // namespace seamcheck::reference
