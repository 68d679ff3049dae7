#include "optimized/cuda/attention/backward.cuh"
#include "optimized/cuda/attention/key_gradients.cuh"
#include "optimized/cuda/attention/query_gradient.cuh"
#include "optimized/cuda/qsa/qsa.hpp"
#include "optimized/cuda/qsa/sparse_iterators.cuh"

namespace seamcheck::optimized::cuda {

void sparse_attention_backward(const SparseAttentionBackward& arguments, Context& context) {
  const SparseAttentionForward& forward = arguments.forward;
  if (forward.keys.rows == 0) return;
  AttentionBackward tensors{forward.q,    forward.k,       forward.v,    forward.o,
                            forward.lse,  arguments.d_o,   arguments.dq, arguments.dk,
                            arguments.dv, forward.queries, forward.keys};
  tensors.scale = forward.scale;
  tensors.softcap = forward.softcap;

  const Context::Scope scope(context);
  const Statistics* statistics = compute_statistics(tensors, context);
  {
    const Context::Scope query_scope(context);
    launch_query_gradient<SparseKeyIterators>(
        tensors, link_queries_to_blocks(forward, kSparseQueryRows, context), statistics, context);
  }
  launch_key_gradients<SparseQueryIterator>(tensors, link_blocks_to_queries(forward, context),
                                            statistics, context);
}

}  // namespace seamcheck::optimized::cuda
