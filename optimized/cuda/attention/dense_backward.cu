#include "optimized/cuda/attention/attention.hpp"
#include "optimized/cuda/attention/backward.cuh"
#include "optimized/cuda/attention/dense_iterators.cuh"
#include "optimized/cuda/attention/query_gradient.cuh"

namespace seamcheck::optimized::cuda {

void attention_backward(const AttentionBackward& arguments, Context& context) {
  if (arguments.queries.rows == 0 && arguments.keys.rows == 0) return;
  const Context::Scope scope(context);
  const Statistics* statistics = compute_statistics(arguments, context);
  launch_query_gradient<DenseKeyIterators>(arguments, DensePlan::of(arguments), statistics,
                                           context);
  dense_key_gradients(arguments, statistics, context);
}

}  // namespace seamcheck::optimized::cuda
