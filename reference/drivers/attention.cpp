// Runs ops/attention.hpp and its limits on one block of queries at a time. Only that block's scores
// are held, and the keys are read a tile at a time, so memory is linear in the length.
//
// A sampled key's gradient is a sum over all queries, each with its lse and o. Computing those is a
// whole forward pass, so they are taken from the outputs under test where the request has them.
// The same goes for the gradient of the sinks, which a sample without keys therefore leaves out.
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

// What stands in for a row of P that is not computed, for one key head of one sequence.
struct KeySizes {
  double largest_k = 0;
  Row v_rms;
};

// What every block shares.
struct Call {
  Call(const Request& request, const Mask& mask)
      : request(request),
        mask(mask),
        plan(request, mask),
        scoring{request.problem.real("scale"), request.problem.signature().parameter("softcap")
                                                   ? request.problem.real("softcap")
                                                   : 0},
        heads(request.problem.integer("hq")),
        q(request, "q", heads),
        k(request, "k", plan.key_heads.count),
        v(request, "v", plan.key_heads.count),
        has_sinks(request.problem.extras.contains("sinks")),
        sinks(has_sinks ? Column(Input(request, "sinks", heads).all_heads(0))
                        : Column::Constant(heads, -kInfinity)),
        sink_parts(plan.blocks.size()) {
    for (const TensorSpec* spec : request.problem.outputs()) {
      if (spec->comparison == Comparison::selection) continue;
      const bool of_keys = spec->axis == Axis::key;
      const RowSet& rows = of_keys ? plan.keys : plan.queries;
      outputs.try_emplace(spec->name, request.problem, spec->name,
                          spec->has_tokens() ? rows : RowSet(1),
                          of_keys ? plan.key_heads.count : heads, plan.key_heads);
      if (!of_keys) continue;
      const int64_t parts = rows.size() * std::ssize(plan.key_heads.wanted) * plan.group;
      key_parts[spec->name] = Array::Zero(parts, request.problem.row_shape(*spec).back());
    }
    if (plan.readers.size() == 0 || !request.inputs.contains("o")) return;
    // The bounds for rounded scores need each row's every weight.
    if (Precision(request.problem.dtype, request.promises).score_u > 0) return;
    given_o.emplace(request, "o", heads);
    if (request.inputs.contains("lse")) given_lse.emplace(request, "lse", heads);
    for (const QueryBlock& block : plan.blocks) {
      if (!block.serves_keys || block.follows) continue;
      key_sizes[{block.sequence, block.key_head}] = sizes_of(block);
    }
  }

  KeySizes sizes_of(const QueryBlock& block) const {
    const Range rows = plan.key_sequences[block.sequence];
    KeySizes sizes{0, Row::Zero(v.width())};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      sizes.largest_k = std::max(sizes.largest_k, k.vector(row, block.key_head).norm());
      sizes.v_rms += v.vector(row, block.key_head).array().square().transpose();
    }
    sizes.v_rms = (sizes.v_rms / static_cast<double>(std::max<int64_t>(rows.size(), 1))).sqrt();
    return sizes;
  }

  limit::Setting setting(int64_t sequence) const {
    return {Precision(request.problem.dtype, request.promises),
            scoring.scale,
            scoring.softcap,
            plan.group,
            plan.query_sequences[sequence].size(),
            plan.key_sequences[sequence].size()};
  }

  // What each query head of its group adds to one key's dk or dv.
  auto parts_of(const std::string& name, int64_t slot, int64_t key_head) {
    const std::vector<int64_t>& wanted = plan.key_heads.wanted;
    const int64_t index = std::ranges::lower_bound(wanted, key_head) - wanted.begin();
    return key_parts.at(name).middleRows((slot * std::ssize(wanted) + index) * plan.group,
                                         plan.group);
  }

  const Request& request;
  const Mask& mask;
  AttentionPlan plan;
  op::Scoring scoring;
  int64_t heads;
  Input q, k, v;
  bool has_sinks;
  Column sinks;
  Outputs outputs;
  std::map<std::string, Array> key_parts;
  std::vector<std::vector<limit::SinkGradient>> sink_parts;  // By block, and head of its group.
  std::optional<Input> given_o, given_lse;
  std::map<std::pair<int64_t, int64_t>, KeySizes> key_sizes;  // By sequence and key head.
};

// The rows of its arrays are (query, head of its group) pairs.
class Block {
 public:
  Block(Call& call, const QueryBlock& block)
      : call_(call),
        block_(block),
        mask_(call.plan, block, call.mask),
        heads_{block.key_head * call.plan.group, (block.key_head + 1) * call.plan.group},
        q_(call.q.gather(mask_.query_rows, heads_)),
        sinks_(call.sinks.segment(heads_.begin, heads_.size()).replicate(block.slots.size(), 1)) {}

  void run(OrderedSum& key_sums) {
    const bool takes_given = !block_.serves_queries && call_.given_o;
    limit::SoftmaxErrors errors = takes_given && call_.given_lse ? given_softmax() : softmax();
    const auto [o, o_error] = takes_given ? given_output(errors) : output(errors);
    if (!block_.serves_queries) {
      const std::vector<int64_t> columns = mask_.keep_keys(call_.plan.keys);
      p_ = p_(Eigen::indexing::all, columns).eval();
      errors.keep_columns(columns);
    }
    if (call_.request.problem.gradients) backward(errors, o, o_error, key_sums);
  }

 private:
  struct Scores {
    Array s;
    op::Visible visible;
    Row k_norms;
  };

  std::vector<Range> tiles() const { return split({0, std::ssize(mask_.key_rows)}, kKeysInTile); }

  Scores scores() const {
    const int64_t keys = std::ssize(mask_.key_rows);
    Scores all{Array(q_.rows(), keys), op::Visible::Constant(q_.rows(), keys, false), Row(keys)};
    for (const Range tile : tiles()) {
      const Array k = read(call_.k, tile);
      all.s.middleCols(tile.begin, tile.size()) = op::scores(q_, k, call_.scoring);
      all.k_norms.segment(tile.begin, tile.size()) = norms(k);
    }
    for (int64_t i = 0; i < q_.rows(); ++i) {
      for (const Range seen : mask_.seen[i / heads_.size()]) {
        all.visible.row(i).segment(seen.begin, seen.size()).setConstant(true);
      }
    }
    return all;
  }

  // Sets p_ and lse_, and writes lse.
  limit::SoftmaxErrors softmax() {
    const auto [s, visible, k_norms] = scores();
    op::Softmax result = op::softmax(s, visible, sinks_);
    p_ = std::move(result.p);
    lse_ = std::move(result.lse);
    const Column q_norms = norms(q_);
    std::vector<limit::RowSizes> rows(s.rows());
    for (int64_t i = 0; i < s.rows(); ++i) {
      const int64_t count = mask_.counts[i / heads_.size()];
      rows[i] = {.keys = count + call_.has_sinks, .lse = lse_[i]};
      if (count == 0) continue;
      const Row seen_norms = visible.row(i).select(k_norms, 0.0);
      const Row seen_scores = visible.row(i).select(s.row(i), 0.0);
      rows[i].norms = q_norms[i] * seen_norms.maxCoeff();
      rows[i].score = seen_scores.abs().maxCoeff();
    }
    limit::SoftmaxErrors errors(call_.setting(block_.sequence), q_.cols(), rows);
    if (const double u = errors.setting().precision.score_u; u > 0) {
      const Array k = read(call_.k, {0, s.cols()});
      const Array terms =
          std::abs(call_.scoring.scale) * op::scores(q_.square(), k.square(), {}).sqrt();
      errors.allow_for(
          limit::rounded_scores(u, s, terms, p_, sink_weights(), lse_, call_.scoring.softcap));
    }
    write("lse", lse_, errors.lse_limit());
    return errors;
  }

  // Sets lse_, and p_ for the sampled keys alone.
  limit::SoftmaxErrors given_softmax() {
    mask_.keep_keys(call_.plan.keys);
    const Scores all = scores();
    lse_ = call_.given_lse->gather(mask_.query_rows, heads_);
    p_ = op::weights(all.s, all.visible, lse_);
    const Column bounds = norms(q_) * key_sizes().largest_k;
    std::vector<limit::RowSizes> rows(q_.rows());
    for (int64_t i = 0; i < q_.rows(); ++i) {
      const auto [scale, softcap] = call_.scoring;
      rows[i] = {mask_.counts[i / heads_.size()] + call_.has_sinks, bounds[i],
                 std::min(std::abs(scale) * bounds[i], softcap > 0 ? softcap : kInfinity), lse_[i]};
    }
    limit::SoftmaxErrors errors(call_.setting(block_.sequence), q_.cols(), rows);
    errors.allow_for_given_lse();
    return errors;
  }

  // Writes o, and returns it with its error.
  Vectors output(const limit::SoftmaxErrors& errors) {
    Array o = Array::Zero(q_.rows(), call_.v.width());
    Array variance = o;
    for (const Range tile : tiles()) {
      const Array p = p_.middleCols(tile.begin, tile.size());
      const Array v = read(call_.v, tile);
      o += op::output(p, v);
      variance += errors.output_variance(p, tile.begin, v);
    }
    const Array o_error = errors.sum_error(o, variance);
    write("o", o, limit::kOutput * o_error);
    return {o, o_error};
  }

  Vectors given_output(const limit::SoftmaxErrors& errors) const {
    const Array o = call_.given_o->gather(mask_.query_rows, heads_);
    return {o, errors.given_output_error(o, key_sizes().v_rms)};
  }

  Column sink_weights() const {
    return call_.has_sinks ? Column((sinks_ - lse_).exp()) : Column::Zero(lse_.size());
  }

  const KeySizes& key_sizes() const {
    return call_.key_sizes.at({block_.sequence, block_.key_head});
  }

  void backward(const limit::SoftmaxErrors& softmax_errors, const Array& o, const Array& o_error,
                OrderedSum& key_sums) {
    const Array d_o = Input(call_.request, "do", call_.heads).gather(mask_.query_rows, heads_);
    limit::GradientErrors errors(softmax_errors, q_, d_o, o, o_error);
    Array dq = Array::Zero(q_.rows(), q_.cols());
    for (const Range tile : tiles()) {
      const Array p = p_.middleCols(tile.begin, tile.size());
      const Array k = read(call_.k, tile);
      const op::Gradients g = op::backward(q_, k, read(call_.v, tile), call_.scoring, p, o, d_o);
      const limit::TileVariances variances = errors.add_tile(k, p, tile.begin, g);
      dq += g.dq;

      if (!block_.serves_keys) continue;
      const Array dk_variance = errors.dk_variance(variances);
      const Array dv_variance = errors.dv_variance(variances);
      key_sums.add_below(mask_.key_rows[tile.end - 1] + 1, [&] {
        add_to_keys("dk", tile, g.dk, dk_variance, g.ds, call_.scoring.scale * q_);
        add_to_keys("dv", tile, g.dv, dv_variance, p, d_o);
      });
    }
    write("dq", dq, errors.dq_limit(dq));
    if (call_.has_sinks && block_.serves_keys) add_to_sinks(softmax_errors, o, o_error, d_o);
  }

  void add_to_sinks(const limit::SoftmaxErrors& errors, const Array& o, const Array& o_error,
                    const Array& d_o) {
    const Column terms = op::sink_gradients(sinks_, lse_, o, d_o);
    const Column weights = sink_weights();
    const Column units = errors.unit() + errors.lse_limit() / limit::kLse;
    auto& parts = call_.sink_parts[&block_ - call_.plan.blocks.data()];
    parts.assign(heads_.size(), limit::SinkGradient(o.cols()));
    for (int64_t i = 0; i < terms.size(); ++i) {
      parts[i % heads_.size()].add(terms[i], weights[i], units[i], d_o.row(i), o_error.row(i));
    }
  }

  Array read(const Input& keys, Range tile) const {
    return keys.gather(std::span(mask_.key_rows).subspan(tile.begin, tile.size()),
                       {block_.key_head, block_.key_head + 1});
  }

  void write(const std::string& name, const Array& values, const Array& limits) {
    if (!block_.serves_queries) return;
    Output& output = call_.outputs.at(name);
    for (int64_t i = 0; i < values.rows(); ++i) {
      const int64_t slot = block_.slots.begin + i / heads_.size();
      const int64_t head = heads_.begin + i % heads_.size();
      output.value(slot, head) = values.row(i);
      output.limit(slot, head) = limits.row(i);
    }
  }

  // The values are left^T right. Until finish_key_limits(), a key's limits hold variances.
  void add_to_keys(const std::string& name, Range tile, const Array& values, const Array& variances,
                   const Array& left, const Array& right) {
    Output& output = call_.outputs.at(name);
    std::vector<Array> parts;
    for (int64_t head = 0; head < heads_.size(); ++head) {
      const auto rows = Eigen::seqN(head, block_.slots.size(), heads_.size());
      parts.push_back(heads_.size() == 1
                          ? values
                          : matmul(Array(left(rows, Eigen::indexing::all)).transpose(),
                                   Array(right(rows, Eigen::indexing::all))));
    }
    for (int64_t j = 0; j < tile.size(); ++j) {
      if (const auto slot = call_.plan.keys.slot(mask_.key_rows[tile.begin + j])) {
        output.value(*slot, block_.key_head) += values.row(j);
        output.limit(*slot, block_.key_head) += variances.row(j);
        auto sums = call_.parts_of(name, *slot, block_.key_head);
        for (int64_t head = 0; head < heads_.size(); ++head) sums.row(head) += parts[head].row(j);
      }
    }
  }

  Call& call_;
  const QueryBlock& block_;
  BlockMask mask_;
  Range heads_;
  Array q_;
  Column sinks_;
  Array p_;
  Column lse_;
};

void finish_key_limits(Call& call, const std::string& name, double factor) {
  const AttentionPlan& plan = call.plan;
  Output& output = call.outputs.at(name);
  for (int64_t slot = 0; slot < plan.keys.size(); ++slot) {
    const limit::Setting setting = call.setting(plan.key_sequences.owner(plan.keys.row(slot)));
    for (const int64_t head : plan.key_heads.wanted) {
      output.limit(slot, head) =
          setting.key_limit(factor, call.parts_of(name, slot, head), output.limit(slot, head));
    }
  }
}

void finish_sinks(Call& call) {
  const Request& request = call.request;
  std::vector<limit::SinkGradient> sums(call.heads, limit::SinkGradient(call.v.width()));
  for (std::size_t i = 0; i < call.sink_parts.size(); ++i) {
    int64_t head = call.plan.blocks[i].key_head * call.plan.group;
    for (const limit::SinkGradient& part : call.sink_parts[i]) sums[head++].add(part);
  }
  const Precision precision(request.problem.dtype, request.promises);
  const int64_t queries = request.problem.layout.tokens();
  const bool is_left_out = request.sample && request.sample->key_rows.empty();
  Output& output = call.outputs.at("dsinks");
  for (int64_t head = 0; head < call.heads; ++head) {
    output.value(0, head) = sums[head].value();
    // A head that is not wanted keeps its NaN.
    output.limit(0, head) += is_left_out ? std::nan("") : sums[head].limit(precision, queries);
  }
}

}  // namespace

Results masked_attention(const Request& request, const Mask& mask) {
  Call call(request, mask);
  const std::vector<QueryBlock>& blocks = call.plan.blocks;
  OrderedSum::Progress progress(blocks.size());
  run_tasks(std::ssize(blocks), [&](int64_t i) {
    OrderedSum key_sums(progress, i, blocks[i].follows);
    Block(call, blocks[i]).run(key_sums);
  });
  if (request.problem.gradients) {
    finish_key_limits(call, "dk", limit::kScoreGradient);
    finish_key_limits(call, "dv", limit::kValueGradient);
    if (call.has_sinks) finish_sinks(call);
  }
  return results_of(call.outputs);
}

// Query i sees the keys in a window around i + d, where d is the number of keys less the number of
// queries, or 0 if they are aligned at the top left. A key range narrows the window.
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

  const Sequences sequences(queries);
  const Tensor* ranges =
      problem.extras.contains("key_range") ? &request.inputs.at("key_range") : nullptr;

  Mask mask;
  mask.keys_seen_by = [&](int64_t sequence, int64_t i) {
    Range seen = op::window(i + d(sequence), before, after, keys[sequence]);
    if (ranges != nullptr) {
      const int64_t row = sequences[sequence].begin + i;
      seen.begin = std::max(seen.begin, static_cast<int64_t>(ranges->get(2 * row)));
      seen.end = std::min(seen.end, static_cast<int64_t>(ranges->get(2 * row + 1)));
    }
    return std::vector{seen};
  };
  mask.queries_seeing = [&](int64_t sequence, int64_t j) {
    return op::window(j - d(sequence), after, before, queries[sequence]);
  };
  return masked_attention(request, mask);
}

}  // namespace seamcheck::reference
