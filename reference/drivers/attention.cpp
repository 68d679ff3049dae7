// Runs ops/attention.hpp and its limits on one block of queries at a time. Only that block's scores
// are held, and the keys are read a tile at a time, so memory is linear in the length.
#include "reference/drivers/attention.hpp"

#include <algorithm>

#include "reference/drivers/attention_plan.hpp"
#include "reference/drivers/tasks.hpp"
#include "reference/drivers/tensors.hpp"
#include "reference/limits/attention.hpp"
#include "reference/ops/attention.hpp"

namespace seamcheck::reference {
namespace {

namespace op = ops::attention;
namespace limit = limits::attention;

constexpr int64_t kKeysInTile = 256;

// What every block shares.
struct Call {
  Call(const Request& request, const Mask& mask)
      : request(request),
        mask(mask),
        plan(request, mask),
        scale(request.problem.real("scale")),
        heads(request.problem.integer("hq")),
        q(request, "q", heads),
        k(request, "k", plan.key_heads.count),
        v(request, "v", plan.key_heads.count) {
    for (const TensorSpec* spec : request.problem.outputs()) {
      if (spec->comparison == Comparison::selection) continue;
      const bool of_keys = spec->axis == Axis::key;
      outputs.try_emplace(spec->name, request.problem, spec->name,
                          of_keys ? plan.keys : plan.queries,
                          of_keys ? plan.key_heads.count : heads, plan.key_heads);
    }
  }

  limit::Setting setting(int64_t sequence) const {
    return {Precision(request.problem.dtype), scale, plan.group,
            plan.query_sequences[sequence].size(), plan.key_sequences[sequence].size()};
  }

  const Request& request;
  const Mask& mask;
  AttentionPlan plan;
  double scale;
  int64_t heads;
  Input q, k, v;
  Outputs outputs;
};

// The rows of its arrays are (query, head of its group) pairs.
class Block {
 public:
  Block(Call& call, const QueryBlock& block)
      : call_(call),
        block_(block),
        mask_(call.plan, block, call.mask),
        heads_{block.key_head * call.plan.group, (block.key_head + 1) * call.plan.group},
        tiles_(split({0, std::ssize(mask_.key_rows)}, kKeysInTile)),
        q_(call.q.gather(mask_.query_rows, heads_)) {}

  void run(OrderedSum& key_sums) {
    const limit::SoftmaxErrors errors = softmax();
    Array o = Array::Zero(q_.rows(), call_.v.width());
    Array variance = o;
    for (const Range tile : tiles_) {
      const Array p = p_.middleCols(tile.begin, tile.size());
      const Array v = read(call_.v, tile);
      o += op::output(p, v);
      variance += errors.output_variance(p, v);
    }
    const Array o_error = errors.sum_error(o, variance);
    write("o", o, limit::kOutput * o_error);
    if (call_.request.problem.gradients) backward(errors, o, o_error, key_sums);
  }

 private:
  // Sets p_, and writes lse.
  limit::SoftmaxErrors softmax() {
    Array s(q_.rows(), std::ssize(mask_.key_rows));
    Row k_norms(s.cols());
    for (const Range tile : tiles_) {
      const Array k = read(call_.k, tile);
      s.middleCols(tile.begin, tile.size()) = op::scores(q_, k, call_.scale);
      k_norms.segment(tile.begin, tile.size()) = norms(k);
    }
    op::Visible visible = op::Visible::Constant(s.rows(), s.cols(), false);
    for (int64_t i = 0; i < s.rows(); ++i) {
      for (const Range seen : mask_.seen[i / heads_.size()]) {
        std::fill_n(&visible(i, seen.begin), seen.size(), true);
      }
    }
    op::Softmax result = op::softmax(s, visible);
    p_ = std::move(result.p);
    limit::SoftmaxErrors errors(call_.setting(block_.sequence), norms(q_), k_norms, q_.cols(), s,
                                visible, result.lse);
    write("lse", result.lse, errors.lse_limit());
    return errors;
  }

  void backward(const limit::SoftmaxErrors& softmax_errors, const Array& o, const Array& o_error,
                OrderedSum& key_sums) {
    const Array d_o = Input(call_.request, "do", call_.heads).gather(mask_.query_rows, heads_);
    limit::GradientErrors errors(softmax_errors, q_, d_o, o_error);
    Array dq = Array::Zero(q_.rows(), q_.cols());
    for (const Range tile : tiles_) {
      const Array p = p_.middleCols(tile.begin, tile.size());
      const Array k = read(call_.k, tile);
      const op::Gradients g = op::backward(q_, k, read(call_.v, tile), call_.scale, p, o, d_o);
      const limit::TileVariances variances = errors.add_tile(k, p, g);
      dq += g.dq;

      const Range key_rows{mask_.key_rows[tile.begin], mask_.key_rows[tile.end - 1] + 1};
      if (call_.plan.keys.slots(key_rows).size() == 0) continue;
      const Array dk_variance = errors.dk_variance(variances);
      const Array dv_variance = errors.dv_variance(variances);
      key_sums.add_below(key_rows.end, [&] {
        add_to_keys("dk", tile, g.dk, dk_variance);
        add_to_keys("dv", tile, g.dv, dv_variance);
      });
    }
    write("dq", dq, errors.dq_limit(dq));
  }

  Array read(const Input& keys, Range tile) const {
    return keys.gather(std::span(mask_.key_rows).subspan(tile.begin, tile.size()),
                       {block_.key_head, block_.key_head + 1});
  }

  void write(const std::string& name, const Array& values, const Array& limits) {
    Output& output = call_.outputs.at(name);
    for (int64_t i = 0; i < values.rows(); ++i) {
      const int64_t slot = block_.slots.begin + i / heads_.size();
      const int64_t head = heads_.begin + i % heads_.size();
      output.value(slot, head) = values.row(i);
      output.limit(slot, head) = limits.row(i);
    }
  }

  // Until finish_key_limits(), a key's limits hold variances.
  void add_to_keys(const std::string& name, Range tile, const Array& values,
                   const Array& variances) {
    Output& output = call_.outputs.at(name);
    for (int64_t j = 0; j < tile.size(); ++j) {
      if (const auto slot = call_.plan.keys.slot(mask_.key_rows[tile.begin + j])) {
        output.value(*slot, block_.key_head) += values.row(j);
        output.limit(*slot, block_.key_head) += variances.row(j);
      }
    }
  }

  Call& call_;
  const QueryBlock& block_;
  BlockMask mask_;
  Range heads_;
  std::vector<Range> tiles_;
  Array q_;
  Array p_;
};

void finish_key_limits(Call& call, const std::string& name, double factor) {
  const AttentionPlan& plan = call.plan;
  Output& output = call.outputs.at(name);
  for (int64_t slot = 0; slot < plan.keys.size(); ++slot) {
    const limit::Setting setting = call.setting(plan.key_sequences.owner(plan.keys.row(slot)));
    for (const int64_t head : plan.key_heads.wanted) {
      output.limit(slot, head) =
          setting.key_limit(factor, output.value(slot, head), output.limit(slot, head));
    }
  }
}

}  // namespace

Results masked_attention(const Request& request, const Mask& mask) {
  Call call(request, mask);
  const std::vector<QueryBlock>& blocks = call.plan.blocks;
  OrderedSum::Progress progress(blocks.size());
  run_tasks(std::ssize(blocks), [&](int64_t i) {
    OrderedSum key_sums(progress, i, blocks[i].follows && request.problem.gradients);
    Block(call, blocks[i]).run(key_sums);
  });
  if (request.problem.gradients) {
    finish_key_limits(call, "dk", limit::kScoreGradient);
    finish_key_limits(call, "dv", limit::kValueGradient);
  }
  return results_of(call.outputs);
}

// Query i sees the keys in a window around i + d, where d is the number of keys less the number of
// queries, or 0 if they are aligned at the top left.
Results attention(const Request& request) {
  const Problem& problem = request.problem;
  const auto reach = [&](const char* name) {
    constexpr int64_t kUnbounded = 2 * kMaxRows;
    return problem.integer(name) < 0 ? kUnbounded : std::min(problem.integer(name), kUnbounded);
  };
  const int64_t before = reach("window_left");
  const int64_t after = problem.flag("causal") ? 0 : reach("window_right");
  const bool top_left = problem.word("align") == "top_left";
  const std::vector<int64_t>& queries = problem.layout.lengths;
  const std::vector<int64_t>& keys = problem.keys().lengths;
  const auto d = [&](int64_t sequence) {
    return top_left ? 0 : keys[sequence] - queries[sequence];
  };

  Mask mask;
  mask.keys_seen_by = [&](int64_t sequence, int64_t i) {
    return std::vector{op::window(i + d(sequence), before, after, keys[sequence])};
  };
  mask.queries_seeing = [&](int64_t sequence, int64_t j) {
    return op::window(j - d(sequence), after, before, queries[sequence]);
  };
  return masked_attention(request, mask);
}

}  // namespace seamcheck::reference
