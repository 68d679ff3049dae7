#include "optimized/cuda/attention/attention.hpp"
#include "optimized/cuda/attention/dense_iterators.cuh"
#include "optimized/cuda/attention/forward.cuh"

namespace seamcheck::optimized::cuda {

void attention_forward(const AttentionForward& arguments, Context& context) {
  if (arguments.queries.rows == 0) return;
  launch_forward<DenseKeyIterators>(arguments, DensePlan::of(arguments), context);
}

}  // namespace seamcheck::optimized::cuda
