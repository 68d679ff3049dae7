#include "seamcheck/optimized/cuda/attention/attention.hpp"
#include "seamcheck/optimized/cuda/attention/backward.cuh"
#include "seamcheck/optimized/cuda/attention/dense_walks.cuh"
#include "seamcheck/optimized/cuda/attention/query_gradient.cuh"

namespace seamcheck::optimized::cuda {

void attention_backward(const AttentionBackward& arguments, Context& context) {
  if (arguments.queries.rows == 0 && arguments.keys.rows == 0) return;
  const Context::Scope scope(context);
  const Statistics* statistics = compute_statistics(arguments, context);
  launch_query_gradient<DenseKeyWalks>(arguments, DensePlan::of(arguments), statistics, context);
  dense_key_gradients(arguments, statistics, context);
}

}  // namespace seamcheck::optimized::cuda
