// With S = scale Q K^T over the keys that each query sees:
//
//   P = softmax(S)    o = P V                         lse = log(rowsum(exp(S)))
//   dv = P^T do       dS = P (do V^T - rowsum(do o))  dq = scale dS K    dk = scale dS^T Q
//
// A kernel rounds the left operand of each product. Those errors are independent, so a product's
// error is a root-sum-square, rss(E, B) = sqrt(E^2 B^2), to which the result's own rounding adds.
#include "reference/masked_attention.hpp"

#include <algorithm>
#include <limits>

#include "reference/algebra.hpp"
#include "reference/attention_plan.hpp"
#include "reference/limits.hpp"

namespace seamcheck::reference {
namespace {

namespace c = limits::attention;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kKeysAtOnce = 256;
// Weights are clamped far below kNegligibleWeight, where arithmetic on their squares is still fast.
constexpr double kLeastExponent = -140;

// A block's rows are (query, head of its group) pairs.
struct Softmax {
  Array q;  // Scaled.
  Array p;
  Column lse;
  Column lse_error;
  Column unit;  // The relative error of a row's weights.
  Array o;
  Array o_error;
};

// A sum of products, and the sum of the squares of their errors.
struct Sum {
  Array value;
  Array variance;
};

class Attention {
 public:
  Attention(const Request& request, const Mask& mask)
      : request_(request),
        mask_(mask),
        plan_(request, mask),
        precision_(request.problem.dtype),
        scale_(request.problem.real("scale")),
        heads_(request.problem.integer("hq")),
        q_(request, "q", heads_),
        k_(request, "k", plan_.key_heads.count),
        v_(request, "v", plan_.key_heads.count) {
    for (const TensorSpec* spec : request.problem.outputs()) {
      if (spec->comparison == Comparison::selection) continue;
      const bool of_keys = spec->axis == Axis::key;
      outputs_.try_emplace(spec->name, request.problem, spec->name,
                           of_keys ? plan_.keys : plan_.queries,
                           of_keys ? plan_.key_heads.count : heads_, plan_.key_heads);
    }
  }

  Results run() {
    std::vector<std::atomic<int64_t>> progress(plan_.blocks.size());
    run_tasks(std::ssize(plan_.blocks), [&](int64_t index) {
      const QueryBlock& block = plan_.blocks[index];
      Turn turn(progress, index, block.follows && request_.problem.gradients);
      const Columns columns(plan_, block, mask_);
      const Softmax softmax = forward(block, columns);
      write("o", block, softmax.o, c::kOutput * softmax.o_error);
      write("lse", block, softmax.lse, c::kLse * softmax.lse_error);
      if (request_.problem.gradients) backward(block, columns, softmax, turn);
    });
    if (request_.problem.gradients) {
      finish_key_limits("dk", c::kScoreGradient);
      finish_key_limits("dv", c::kValueGradient);
    }
    return results_of(outputs_);
  }

 private:
  Softmax forward(const QueryBlock& block, const Columns& columns) const {
    const int64_t keys = std::ssize(columns.key_rows);
    Softmax s;
    s.q = scale_ * read_queries(q_, block);
    const int64_t rows = s.q.rows();
    s.p.resize(rows, keys);
    Column key_norms(keys);
    for_each_span(columns, [&](Range span) {
      const Array k = read_keys(k_, block, columns, span);
      times_transpose(s.p.middleCols(span.begin, span.size()), s.q, k);
      key_norms.segment(span.begin, span.size()) = k.square().rowwise().sum().sqrt();
    });

    s.lse.resize(rows);
    s.lse_error.resize(rows);
    s.unit.resize(rows);
    for (int64_t i = 0; i < rows; ++i) {
      normalize_row(s, i, columns.seen[i / plan_.group], key_norms);
    }

    Sum o{Array::Zero(rows, v_.width()), Array::Zero(rows, v_.width())};
    for_each_span(columns, [&](Range span) {
      Array v = read_keys(v_, block, columns, span);
      add_product(o.value, s.p.middleCols(span.begin, span.size()), v);
      Array p_error = weight_error(s, block, span);
      add_product(o.variance, p_error *= p_error, v *= v);
    });
    s.o_error = total_error(o, s.unit);
    s.o = std::move(o.value);
    return s;
  }

  // Turns a row of scores into weights. A row that sees no key gets zeros, and an lse of -inf.
  void normalize_row(Softmax& s, int64_t i, const std::vector<Range>& seen,
                     const Column& key_norms) const {
    const auto part = [&](Range range) { return s.p.row(i).segment(range.begin, range.size()); };
    double top = -kInfinity;
    double bottom = kInfinity;
    double longest_key = 0;
    int64_t count = 0;
    for (const Range& range : seen) {
      top = std::max(top, part(range).maxCoeff());
      bottom = std::min(bottom, part(range).minCoeff());
      longest_key = std::max(longest_key, key_norms.segment(range.begin, range.size()).maxCoeff());
      count += range.size();
    }
    s.p.row(i) = (s.p.row(i) - top).max(kLeastExponent).min(0.0).exp();
    int64_t hidden = 0;
    for (const Range& range : seen) {
      part({hidden, range.begin}).setZero();
      hidden = range.end;
    }
    part({hidden, s.p.cols()}).setZero();
    if (seen.empty()) {
      s.lse[i] = -kInfinity;
      s.lse_error[i] = 0;
      s.unit[i] = precision_.u;
      return;
    }
    const double sum = s.p.row(i).sum();
    s.p.row(i) *= 1 / sum;
    s.lse[i] = top + std::log(sum);

    const double uncancelled = s.q.row(i).matrix().norm() * longest_key + std::abs(s.lse[i]);
    const double walk = std::sqrt(s.q.cols()) * std::max(top, -bottom);
    const double score_error = precision_.w * (c::kScore * uncancelled + c::kScoreWalk * walk);
    s.unit[i] = precision_.unit(count) + score_error;
    s.lse_error[i] = score_error + precision_.w * (limits::kSteps + std::sqrt(count));
    if (precision_.narrow) s.lse_error[i] += c::kCheapExponential / c::kLse;
  }

  void backward(const QueryBlock& block, const Columns& columns, const Softmax& s, Turn& turn) {
    const Array d_o = read_queries(Input(request_, "do", heads_), block);
    const Array d_o_squared = d_o.square();
    const Array q_squared = s.q.square();
    const Column delta = (d_o * s.o).rowwise().sum();
    // Kernels take delta from the rounded o. Its error is the same for all keys of a row.
    const Column delta_error = (d_o * s.o_error).square().rowwise().sum().sqrt();

    const Array zeros = Array::Zero(s.q.rows(), s.q.cols());
    Sum dq{zeros, zeros};
    Array mean_key = zeros;
    for_each_span(columns, [&](Range span) {
      const Array k = scale_ * read_keys(k_, block, columns, span);
      const auto p = s.p.middleCols(span.begin, span.size());
      const Array p_error = weight_error(s, block, span);
      Array dp(p.rows(), p.cols());
      times_transpose(dp, d_o, read_keys(v_, block, columns, span));
      dp.colwise() -= delta;
      const Array ds = p * dp;
      Array ds_variance = p_error * dp.abs() + p.colwise() * delta_error;
      // dS may be rounded before it is scaled, or after.
      add_underflow(ds_variance, ds, block, 1 / std::clamp(std::abs(scale_), precision_.u, 1.0));
      ds_variance = ds_variance.square();

      add_product(dq.value, ds, k);
      add_product(dq.variance, ds_variance, k.square());
      add_product(mean_key, p, k);

      const int64_t end = columns.key_rows[span.end - 1] + 1;
      if (plan_.keys.slots({columns.key_rows[span.begin], end}).size() == 0) return;
      const Sum dk{transpose_times(ds, s.q), transpose_times(ds_variance, q_squared)};
      const Sum dv{transpose_times(p, d_o), transpose_times(p_error.square(), d_o_squared)};
      turn.take(end, [&] {
        add_to_keys("dk", block, columns, span, dk);
        add_to_keys("dv", block, columns, span, dv);
      });
    });
    write("dq", block, dq.value,
          c::kScoreGradient * (total_error(dq, s.unit) + mean_key.abs().colwise() * delta_error));
  }

  Array weight_error(const Softmax& s, const QueryBlock& block, Range span) const {
    const auto p = s.p.middleCols(span.begin, span.size());
    Array error = p.colwise() * s.unit + limits::kNegligibleWeight;
    if (precision_.underflow > limits::kNegligibleWeight) add_underflow(error, p, block, 1);
    return error;
  }

  // Operands that underflow to zero all err the same way. Their sum is at most sqrt(n) times their
  // root-sum-square, so they count that much more.
  void add_underflow(Array& error, const ConstBlock& operand, const QueryBlock& block,
                     double stretch) const {
    const double least = stretch * precision_.underflow;
    const int64_t terms = std::max(plan_.key_sequences[block.sequence].size(),
                                   plan_.query_sequences[block.sequence].size() * plan_.group);
    const double flushed = 1 + std::sqrt(terms) / c::kOutput;
    for (int64_t i = 0; i < error.rows(); ++i) {
      const double* values = operand.row(i).data();
      double* errors = error.row(i).data();
      for (int64_t j = 0; j < error.cols(); ++j) {
        const double size = std::abs(values[j]);
        errors[j] += size < least ? flushed * size : least;
      }
    }
  }

  Array total_error(const Sum& sum, const Column& unit) const {
    return sum.variance.sqrt() + sum.value.abs().colwise() * unit + precision_.underflow;
  }

  // Until finish_key_limits, a key's limits hold variances.
  void add_to_keys(const std::string& name, const QueryBlock& block, const Columns& columns,
                   Range span, const Sum& sum) {
    Output& output = outputs_.at(name);
    for (int64_t j = 0; j < span.size(); ++j) {
      if (const auto slot = plan_.keys.slot(columns.key_rows[span.begin + j])) {
        as_row(output.value(*slot, block.key_head)) += sum.value.row(j);
        as_row(output.limit(*slot, block.key_head)) += sum.variance.row(j);
      }
    }
  }

  void finish_key_limits(const std::string& name, double factor) {
    Output& output = outputs_.at(name);
    // Each query head's part may be rounded before they are summed.
    const double underflow = std::sqrt(plan_.group) * precision_.underflow;
    for (int64_t slot = 0; slot < plan_.keys.size(); ++slot) {
      const int64_t sequence = plan_.key_sequences.owner(plan_.keys.row(slot));
      const double unit = precision_.unit(plan_.query_sequences[sequence].size() * plan_.group);
      for (const int64_t head : plan_.key_heads.wanted) {
        auto limit = as_row(output.limit(slot, head));
        limit = factor * (limit.sqrt() + unit * as_row(output.value(slot, head)).abs() + underflow);
      }
    }
  }

  template <class Visit>
  static void for_each_span(const Columns& columns, Visit visit) {
    const int64_t keys = std::ssize(columns.key_rows);
    for (int64_t j = 0; j < keys; j += kKeysAtOnce) visit({j, std::min(j + kKeysAtOnce, keys)});
  }

  Array read_queries(const Input& input, const QueryBlock& block) const {
    Array rows(block.slots.size() * plan_.group, input.width());
    for (int64_t i = 0; i < rows.rows(); ++i) {
      input.read(plan_.queries.row(slot_of(block, i)), head_of(block, i), rows.row(i).data());
    }
    return rows;
  }

  static Array read_keys(const Input& input, const QueryBlock& block, const Columns& columns,
                         Range span) {
    Array rows(span.size(), input.width());
    for (int64_t j = 0; j < rows.rows(); ++j) {
      input.read(columns.key_rows[span.begin + j], block.key_head, rows.row(j).data());
    }
    return rows;
  }

  void write(const std::string& name, const QueryBlock& block, const Array& value,
             const Array& limit) {
    Output& output = outputs_.at(name);
    for (int64_t i = 0; i < value.rows(); ++i) {
      as_row(output.value(slot_of(block, i), head_of(block, i))) = value.row(i);
      as_row(output.limit(slot_of(block, i), head_of(block, i))) = limit.row(i);
    }
  }

  int64_t slot_of(const QueryBlock& block, int64_t i) const {
    return block.slots.begin + i / plan_.group;
  }
  int64_t head_of(const QueryBlock& block, int64_t i) const {
    return block.key_head * plan_.group + i % plan_.group;
  }

  const Request& request_;
  const Mask& mask_;
  AttentionPlan plan_;
  Precision precision_;
  double scale_;
  int64_t heads_;
  Input q_, k_, v_;
  std::map<std::string, Output> outputs_;
};

}  // namespace

Results masked_attention(const Request& request, const Mask& mask) {
  return Attention(request, mask).run();
}

}  // namespace seamcheck::reference
