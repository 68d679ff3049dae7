#include "seamcheck/optimized/cuda/attention/attention.hpp"
#include "seamcheck/optimized/cuda/attention/dense_walks.cuh"
#include "seamcheck/optimized/cuda/attention/forward.cuh"

namespace seamcheck::optimized::cuda {

void attention_forward(const AttentionForward& arguments, Context& context) {
  if (arguments.queries.rows == 0) return;
  launch_forward<DenseKeyWalks>(arguments, DensePlan::of(arguments), context);
}

}  // namespace seamcheck::optimized::cuda
