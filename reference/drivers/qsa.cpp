// The three steps of sparse attention, each alone and together as one layer.
#include <algorithm>

#include "reference/drivers/attention.hpp"
#include "reference/drivers/qsa_select.hpp"
#include "reference/drivers/tasks.hpp"
#include "reference/drivers/tensors.hpp"
#include "reference/limits/qsa_compress.hpp"
#include "reference/ops/qsa_attention.hpp"
#include "reference/ops/qsa_compress.hpp"

namespace seamcheck::reference {
namespace {

namespace op = ops::qsa_compress;
namespace limit = limits::qsa_compress;

// The rows of each sequence's complete blocks in a block tensor.
Sequences block_sequences(const Problem& problem) {
  const int64_t block_size = problem.integer("block_size");
  std::vector<int64_t> blocks = problem.layout.lengths;
  for (int64_t& count : blocks) count /= block_size;
  return Sequences(blocks);
}

// Of each sampled token, its own block, or the last one before it.
RowSet wanted_blocks(const Request& request, const Sequences& tokens, const Sequences& blocks) {
  if (!request.sample) return RowSet(blocks.total());
  const int64_t block_size = request.problem.integer("block_size");
  std::vector<int64_t> rows;
  for (const int64_t row : request.sample->rows) {
    const int64_t sequence = tokens.owner(row);
    const int64_t id =
        std::min((row - tokens[sequence].begin) / block_size, blocks[sequence].size() - 1);
    if (id >= 0) rows.push_back(blocks[sequence].begin + id);
  }
  return RowSet(std::move(rows));
}

// Runs ops/qsa_compress.hpp and its limits with one of the weights.
class NormAndRotation {
 public:
  NormAndRotation(const Request& request, const std::string& weight)
      : precision_(request.problem.dtype),
        block_size_(request.problem.integer("block_size")),
        layer_{Input(request, weight).all_heads(0), request.problem.real("eps"),
               op::frequencies(request.problem.integer("rope_dim"),
                               request.problem.real("rope_theta"))} {}

  Vectors apply(const Array& x, const Array& magnitude, int64_t position) const {
    const op::Forward f = op::norm_and_rotate(layer_, x, position);
    return {f.y, limit::limit(precision_, layer_, magnitude, f)};
  }

  // The blocks `ids` of the sequence whose keys start at `first_row`.
  Vectors compress(const Input& keys, int64_t first_row, Range ids) const {
    Vectors blocks{Array(ids.size(), keys.width()), Array(ids.size(), keys.width())};
    for (int64_t i = 0; i < ids.size(); ++i) {
      const int64_t position = (ids.begin + i) * block_size_;
      const int64_t row = first_row + position;
      const Array k = keys.block({row, row + block_size_}, {0, keys.width()});
      const Array mean = op::pool(k);
      const Vectors block = apply(mean, limit::pooled_magnitude(k, mean), position);
      blocks.value.row(i) = block.value.row(0);
      blocks.limit.row(i) = block.limit.row(0);
    }
    return blocks;
  }

 private:
  Precision precision_;
  int64_t block_size_;
  op::Layer layer_;
};

BlockIds given_blocks(const Request& request) {
  return [blocks = Input(request, "blocks")](int64_t row) {
    const Vector ids = blocks.vector(row);
    return std::vector<double>(ids.data(), ids.data() + ids.size());
  };
}

Results attend_to_blocks(const Request& request, const BlockIds& ids) {
  const Sequences sequences(request.problem.layout.lengths);
  const int64_t block_size = request.problem.integer("block_size");
  Mask mask;
  mask.keys_seen_by = [&](int64_t sequence, int64_t p) {
    return ops::qsa_attention::keys_seen(p, ids(sequences[sequence].begin + p), block_size);
  };
  mask.queries_seeing = [&](int64_t sequence, int64_t key) {
    return Range{key, sequences[sequence].size()};
  };
  return masked_attention(request, mask);
}

}  // namespace

Results qsa_compress(const Request& request) {
  const Sequences tokens(request.problem.layout.lengths);
  const Sequences blocks = block_sequences(request.problem);
  const RowSet wanted = wanted_blocks(request, tokens, blocks);
  const Input keys(request, "k");
  const NormAndRotation norm(request, "weight");
  Output output(request.problem, "k_blocks", wanted);
  run_tasks(wanted.size(), [&](int64_t slot) {
    const int64_t sequence = blocks.owner(wanted.row(slot));
    const int64_t id = wanted.row(slot) - blocks[sequence].begin;
    const Vectors block = norm.compress(keys, tokens[sequence].begin, {id, id + 1});
    output.value(slot) = block.value.row(0);
    output.limit(slot) = block.limit.row(0);
  });
  return {{"k_blocks", output.expected()}};
}

Results qsa_select(const Request& request) {
  const Sequences blocks = block_sequences(request.problem);
  const Input k(request, "k_blocks");
  Indexer indexer;
  indexer.keys = [&](int64_t sequence) {
    return Vectors{k.block(blocks[sequence], {0, k.width()}), {}};
  };
  indexer.query = [q = Input(request, "q", request.problem.integer("hi"))](int64_t row, int64_t) {
    return Vectors{q.all_heads(row), {}};
  };
  if (request.problem.extras.contains("weights")) {
    indexer.weights = [weights = Input(request, "weights")](int64_t row) {
      return Row(weights.all_heads(row));
    };
  }
  return {{"blocks", select_blocks(request, indexer).blocks}};
}

Results qsa_attention(const Request& request) {
  return attend_to_blocks(request, given_blocks(request));
}

// The indexer's normed operands carry their limits into the slack of the scores. Attention then
// uses the selection under test, if there is one, so that a near tie that fell the other way is not
// counted as wrong attention.
Results qsa(const Request& request) {
  const Sequences tokens(request.problem.layout.lengths);
  const Sequences blocks = block_sequences(request.problem);
  const Input index_k(request, "index_k");
  const NormAndRotation key_norm(request, "index_k_weight");

  Indexer indexer;
  indexer.keys = [&](int64_t sequence) {
    return key_norm.compress(index_k, tokens[sequence].begin, {0, blocks[sequence].size()});
  };
  indexer.query = [index_q = Input(request, "index_q", request.problem.integer("hi")),
                   norm = NormAndRotation(request, "index_q_weight")](int64_t row, int64_t p) {
    const Array q = index_q.all_heads(row);
    return norm.apply(q, q.abs(), p);
  };

  Selected selected = select_blocks(request, indexer);
  Results results = attend_to_blocks(
      request, request.inputs.contains("blocks") ? given_blocks(request) : selected.ids);
  results["blocks"] = std::move(selected.blocks);
  return results;
}

}  // namespace seamcheck::reference
