#include "optimized/cuda/attention/backward.cuh"
#include "optimized/cuda/attention/dense_iterators.cuh"
#include "optimized/cuda/attention/key_gradients.cuh"

namespace seamcheck::optimized::cuda {

void dense_key_gradients(const AttentionBackward& arguments, const Statistics* statistics,
                         Context& context) {
  const Context::Scope scope(context);
  DensePlan plan = DensePlan::of(arguments);
  plan.inverse = invert_key_ranges(arguments, context);
  launch_key_gradients<DenseQueryIterator>(arguments, plan, statistics, context);
}

}  // namespace seamcheck::optimized::cuda
