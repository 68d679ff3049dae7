// The three steps as one layer. The indexer's normed operands carry their limits into the slack of
// the scores. Attention then uses the selection under test, if there is one, so that a near tie
// that fell the other way is not counted as wrong attention.
#include "reference/qsa.hpp"

namespace seamcheck::reference {

Results qsa(const Request& request) {
  const Sequences tokens(request.problem.layout.lengths);
  const Sequences blocks = block_sequences(request.problem);
  const Input index_k(request, "index_k");
  const NormAndRotation key_norm(request, "index_k_weight");

  Indexer indexer;
  indexer.keys = [&](int64_t sequence) {
    return key_norm.compress(index_k, tokens[sequence].begin, {0, blocks[sequence].size()});
  };
  indexer.query = [index_q = Input(request, "index_q"), heads = request.problem.integer("hi"),
                   norm = NormAndRotation(request, "index_q_weight")](int64_t row, int64_t p) {
    Array q(heads, index_q.width() / heads);
    index_q.read(row, 0, q.data());
    return norm(q, q.abs(), p);
  };

  Selected selected = select_blocks(request, indexer);
  Results results = attend_to_blocks(
      request, request.inputs.contains("blocks") ? given_blocks(request) : selected.ids);
  results["blocks"] = std::move(selected.blocks);
  return results;
}

}  // namespace seamcheck::reference
