#include "optimized/cuda/attention/forward.cuh"
#include "optimized/cuda/qsa/qsa.hpp"
#include "optimized/cuda/qsa/sparse_iterators.cuh"

namespace seamcheck::optimized::cuda {

void sparse_attention_forward(const SparseAttentionForward& arguments, Context& context) {
  if (arguments.queries.rows == 0) return;
  const Context::Scope scope(context);
  AttentionForward tensors{arguments.q, arguments.k, arguments.v, arguments.o, arguments.lse};
  tensors.scale = arguments.scale;
  tensors.softcap = arguments.softcap;
  tensors.sinks = arguments.sinks;
  launch_forward<SparseKeyIterators>(
      tensors, link_queries_to_blocks(arguments, kSparseQueryRows, context), context);
}

}  // namespace seamcheck::optimized::cuda
