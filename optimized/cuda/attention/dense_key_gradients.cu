#include "optimized/cuda/attention/backward.cuh"
#include "optimized/cuda/attention/dense_iterators.cuh"
#include "optimized/cuda/attention/key_gradients.cuh"

namespace seamcheck::optimized::cuda {

void dense_key_gradients(const AttentionBackward& arguments, const Statistics* statistics,
                         Context& context) {
  launch_key_gradients<DenseQueryIterator>(arguments, DensePlan::of(arguments), statistics,
                                           context);
}

}  // namespace seamcheck::optimized::cuda
