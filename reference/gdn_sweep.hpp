// The forward recurrence of gdn.cpp over some tokens: where that reference spends its time.
#pragma once

#include <vector>

#include "reference/products.hpp"

namespace seamcheck::reference {

struct SweepToken {
  double decay, beta;
  const double *q, *k, *v;
  // Results, with an entry for each column of the state.
  double* recalled;  // P^T k
  double* o;
  double* squares;  // The sum of squares in the new state's column.
};

// `state` is K x V. No bit depends on `lanes`, which are 4 or widest_vector().
void sweep(Strided<double> state, const std::vector<SweepToken>& tokens,
           int lanes = widest_vector());

}  // namespace seamcheck::reference
