#include "reference/algebra.hpp"

#include "reference/products.hpp"

namespace seamcheck::reference {
namespace {

Factor factor(const ConstBlock& x) { return {x.data(), x.rows(), x.cols(), x.outerStride(), 1}; }
template <class Entries>
Strided<double> target(Entries& x) {
  return {x.data(), x.rows(), x.cols(), x.outerStride(), 1};
}

}  // namespace

void add_product(Block sum, const ConstBlock& a, const ConstBlock& b) {
  multiply_add(target(sum), factor(a), factor(b));
}

Array transpose_times(const ConstBlock& a, const ConstBlock& b) {
  Array result = Array::Zero(a.cols(), b.cols());
  multiply_add(target(result), factor(a).transposed(), factor(b));
  return result;
}

void times_transpose(Block result, const ConstBlock& a, const ConstBlock& b) {
  result.setZero();
  multiply_add(target(result), factor(a), factor(b).transposed());
}

}  // namespace seamcheck::reference
