#include "reference/arrays.hpp"

namespace seamcheck::reference {

constexpr int kByColumn = Eigen::ColMajor;
constexpr int kByRow = Eigen::RowMajor;

template <int kLeftOrder, int kRightOrder>
Array product(const Operand<kLeftOrder>& a, const Operand<kRightOrder>& b) {
  Array result(a.rows(), b.cols());
  result.matrix().noalias() = a.matrix() * b.matrix();
  return result;
}

template Array product<kByRow, kByRow>(const Operand<kByRow>&, const Operand<kByRow>&);
template Array product<kByRow, kByColumn>(const Operand<kByRow>&, const Operand<kByColumn>&);
template Array product<kByColumn, kByRow>(const Operand<kByColumn>&, const Operand<kByRow>&);

Column norms(const Operand<kByRow>& x) { return x.square().rowwise().sum().sqrt(); }

}  // namespace seamcheck::reference
