#include "seamcheck/reference/algebra.hpp"

namespace seamcheck::reference {

void add_product(Block sum, const ConstBlock& a, const ConstBlock& b) {
  sum.matrix().noalias() += a.matrix() * b.matrix();
}

Array transpose_times(const ConstBlock& a, const ConstBlock& b) {
  Array result(a.cols(), b.cols());
  result.matrix().noalias() = a.matrix().transpose() * b.matrix();
  return result;
}

void times_transpose(Block result, const ConstBlock& a, const ConstBlock& b) {
  result.matrix().noalias() = a.matrix() * b.matrix().transpose();
}

}  // namespace seamcheck::reference
