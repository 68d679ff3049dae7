// The gated delta rule, token by token, for one sequence and value head (q is scaled):
//
//   P = exp(g) S    r = v - P^T k    S = P + beta k r^T    o = S^T q
//
// Backward, with D the gradient of S:
//
//   D += q do^T     w = D^T k        dq = S do             dk = beta (D r - P w)
//   dv = beta w     dbeta = w . r    dg = <D, S> - v . dv  D = exp(g) (D - beta k w^T)
//
// The backward sweep needs r but not the states: <D, S> is the next token's dg plus o . do, and
// P w comes from a second forward sweep. A checkpoint in each chunk gives <D, S> afresh, so that
// the rounding of that running sum stays local.
#include <algorithm>

#include "reference/algebra.hpp"
#include "reference/gdn_limits.hpp"
#include "reference/gdn_sweep.hpp"
#include "reference/rows.hpp"

namespace seamcheck::reference {
namespace {

using Matrix = Eigen::MatrixXd;  // A state is K x V.
using Vector = Eigen::VectorXd;

constexpr int64_t kChunk = limits::gdn::kChunk;
constexpr double kL2NormEps = 1e-6;

// What every head shares.
struct Layer {
  Layer(const Request& request, const RowSet& rows)
      : problem(request.problem),
        rows(rows),
        key_heads(request, "hk"),
        heads(problem.integer("hv")),
        scale(problem.real("scale")),
        l2norm(problem.flag("l2norm")),
        precision(problem.dtype) {
    for (const TensorSpec* spec : problem.inputs()) {
      inputs.try_emplace(spec->name, request, spec->name, heads_of(*spec));
    }
  }

  int64_t heads_of(const TensorSpec& spec) const { return problem.integer(spec.dims.front()); }

  const Problem& problem;
  const RowSet& rows;
  KeyHeads key_heads;
  int64_t heads;
  double scale;
  bool l2norm;
  Precision precision;
  std::map<std::string, Input> inputs;
  std::map<std::string, Output> outputs;
};

// One head's vector of an input, token by token.
class Reader {
 public:
  Reader(const Layer& layer, const std::string& name, Range rows, int64_t head)
      : input_(layer.inputs.at(name)), first_(rows.begin), head_(head), x_(input_.width()) {}

  Vector& operator()(int64_t t) {
    input_.read(first_ + t, head_, x_.data());
    return x_;
  }

 private:
  const Input& input_;
  int64_t first_;
  int64_t head_;
  Vector x_;
};

double l2norm_divisor(const Vector& x) { return std::sqrt(x.squaredNorm() + kL2NormEps); }

// Adds to the wanted rows of one head of an output.
class Writer {
 public:
  Writer(Layer& layer, const std::string& name, Range rows, int64_t head)
      : output_(layer.outputs.at(name)), wanted_(layer.rows), first_(rows.begin), head_(head) {}

  void add(int64_t t, std::span<const double> values, double factor = 1) {
    if (const auto slot = wanted_.slot(first_ + t)) {
      const std::span<double> sum = output_.value(*slot, head_);
      for (std::size_t i = 0; i < values.size(); ++i) sum[i] += factor * values[i];
    }
  }
  void add(int64_t t, double value) { add(t, {&value, 1}); }

  // The heads of a group err independently.
  void add_limit(int64_t t, double limit) {
    if (const auto slot = wanted_.slot(first_ + t)) {
      double& total = output_.limit(*slot, head_)[0];
      total = std::hypot(total, limit);
    }
  }

 private:
  Output& output_;
  const RowSet& wanted_;
  int64_t first_;
  int64_t head_;
};

class Head {
 public:
  Head(Layer& layer, int64_t sequence, Range rows, int64_t head)
      : layer_(layer),
        sequence_(sequence),
        rows_(rows),
        head_(head),
        key_head_(head / (layer.heads / layer.key_heads.count)),
        q_(layer, "q", rows, key_head_),
        k_(layer, "k", rows, key_head_),
        v_(layer, "v", rows, head),
        sizes_{.key_dim = layer.inputs.at("k").width(),
               .value_dim = layer.inputs.at("v").width(),
               .tokens = std::vector<TokenSizes>(rows.size())} {}

  // `state_slot` is the sequence's place in ht and dh0.
  void run(int64_t state_slot) {
    const bool gradients = layer_.problem.gradients;
    const Matrix h0 = read_state("h0");
    const Matrix ht = forward(h0);
    Matrix dh0;
    if (gradients) {
      dh0 = backward(ht);
      forward_again(h0);
    }

    const HeadLimits limits = gdn_limits(sizes_, layer_.precision, gradients);
    write_state("ht", state_slot, ht, limits.ht);
    write_limits(writer("o"), limits, &TokenLimits::o);
    if (!gradients) return;
    if (layer_.outputs.contains("dh0")) write_state("dh0", state_slot, dh0, limits.dh0);
    write_limits(key_writer("dq"), limits, &TokenLimits::dq, std::abs(layer_.scale));
    write_limits(key_writer("dk"), limits, &TokenLimits::dk);
    write_limits(writer("dv"), limits, &TokenLimits::dv);
    write_limits(writer("dg"), limits, &TokenLimits::dg);
    write_limits(writer("dbeta"), limits, &TokenLimits::dbeta);
  }

 private:
  Matrix forward(Matrix s) {
    const int64_t chunk = std::min(kChunk, rows_.size());
    // A column for each token of a chunk. The keys reach back over two.
    Matrix q(sizes_.key_dim, chunk), k(sizes_.key_dim, 2 * chunk), v(sizes_.value_dim, chunk);
    Matrix recalled(v.rows(), chunk), o(v.rows(), chunk), squares(v.rows(), chunk);
    const auto key_at = [&](int64_t t) { return k.col(t % k.cols()); };
    const bool gradients = layer_.problem.gradients;
    if (gradients) r_.resize(sizes_.value_dim, rows_.size());
    Writer o_out = writer("o");
    sizes_.h0 = rms(s);
    for (int64_t first = 0; first < rows_.size(); first += chunk) {
      const int64_t end = std::min(first + chunk, rows_.size());
      std::vector<SweepToken> tokens;
      for (int64_t t = first, i = 0; t < end; ++t, ++i) {
        TokenSizes& x = sizes_.tokens[t];
        x.g = layer_.inputs.at("g").scalar(rows_.begin + t, head_);
        x.decay = std::exp(x.g);
        x.beta = layer_.inputs.at("beta").scalar(rows_.begin + t, head_);
        q.col(i) = query(t), key_at(t) = key(t), v.col(i) = v_(t);
        tokens.push_back({x.decay, x.beta, &q(0, i), key_at(t).data(), &v(0, i), &recalled(0, i),
                          &o(0, i), &squares(0, i)});
      }
      sweep({s.data(), s.rows(), s.cols(), 1, s.rows()}, tokens);
      if (gradients && end % kChunk == 0) checkpoints_.push_back(s);

      for (int64_t t = first, i = 0; t < end; ++t, ++i) {
        const auto r = v.col(i) - recalled.col(i);
        o_out.add(t, {&o(0, i), &o(0, i) + o.rows()});
        TokenSizes& x = sizes_.tokens[t];
        x.q = q.col(i).norm(), x.k = key_at(t).norm(), x.v = rms(v.col(i));
        x.recalled = rms(recalled.col(i)), x.r = rms(r), x.o = rms(o.col(i));
        x.state = std::sqrt(squares.col(i).sum() / static_cast<double>(s.size()));
        for (int64_t lag = 0; lag < std::min(t + 1, kChunk); ++lag) {
          x.q_overlaps[lag] = dot(key_at(t - lag).data(), &q(0, i), k.rows());
          x.k_overlaps[lag] = dot(key_at(t - lag).data(), key_at(t).data(), k.rows());
        }
        if (!gradients) continue;
        r_.col(t) = r;
        outputs_dot_gradients_.push_back(o.col(i).dot(d_o()(t)));
      }
    }
    return s;
  }

  // Gives dv, dg, dbeta and the first part of dk, and returns dh0.
  Matrix backward(const Matrix& ht) {
    Writer dk_out = key_writer("dk"), dv_out = writer("dv");
    Writer dg_out = writer("dg"), dbeta_out = writer("dbeta");
    Matrix d = read_state("dht");
    Vector write(sizes_.key_dim), w(sizes_.value_dim);
    w_.resize(sizes_.value_dim, rows_.size());
    sizes_.dht = rms(d);
    double later_dg = d.cwiseProduct(ht).sum();
    for (int64_t t = rows_.size() - 1; t >= 0; --t) {
      TokenSizes& x = sizes_.tokens[t];
      const Vector& k = key(t);
      if ((t + 1) % kChunk == 0) {
        later_dg = d.cwiseProduct(checkpoints_[t / kChunk]).sum();
      }

      update(d, 1, query(t), 1, d_o()(t));
      w.noalias() = d.transpose() * k;
      write.noalias() = d * r_.col(t);
      x.dbeta = w.dot(r_.col(t));
      x.dg = later_dg = later_dg + outputs_dot_gradients_[t] - x.beta * w.dot(v_(t));
      dk_out.add(t, span_of(write), x.beta);
      dv_out.add(t, span_of(w), x.beta);
      dg_out.add(t, x.dg);
      dbeta_out.add(t, x.dbeta);

      x.gradient = rms(d), x.w = rms(w), x.write = rms(write);
      update(d, x.decay, k, -x.decay * x.beta, w);
      w_.col(t) = w;
    }
    return d;
  }

  // Gives dq and the rest of dk.
  void forward_again(Matrix s) {
    Writer dq_out = key_writer("dq"), dk_out = key_writer("dk");
    Vector erase(sizes_.key_dim), dq(sizes_.key_dim);
    for (int64_t t = 0; t < rows_.size(); ++t) {
      TokenSizes& x = sizes_.tokens[t];
      const Vector& gradient = d_o()(t);
      erase.noalias() = x.decay * (s * w_.col(t));
      update(s, x.decay, key(t), x.beta, r_.col(t));
      dq.noalias() = s * gradient;
      dk_out.add(t, span_of(erase), -x.beta);
      dq_out.add(t, span_of(dq), layer_.scale);
      x.d_o = rms(gradient), x.erase = rms(erase), x.dq = rms(dq);
    }
  }

  // S = decay S + factor a b^T
  static void update(Matrix& s, double decay, const Vector& a, double factor,
                     const Eigen::Ref<const Vector>& b) {
    for (int64_t j = 0; j < s.cols(); ++j) s.col(j) = decay * s.col(j) + (factor * b[j]) * a;
  }

  Vector& normed(Vector& x) const { return layer_.l2norm ? x /= l2norm_divisor(x) : x; }
  const Vector& query(int64_t t) { return normed(q_(t)) *= layer_.scale; }
  const Vector& key(int64_t t) { return normed(k_(t)); }
  Reader& d_o() { return d_o_ ? *d_o_ : d_o_.emplace(layer_, "do", rows_, head_); }

  static std::span<const double> span_of(const Vector& x) {
    return {x.data(), x.data() + x.size()};
  }
  Writer writer(const std::string& name) { return {layer_, name, rows_, head_}; }
  Writer key_writer(const std::string& name) { return {layer_, name, rows_, key_head_}; }

  static void write_limits(Writer writer, const HeadLimits& limits, double TokenLimits::*member,
                           double factor = 1) {
    for (int64_t t = 0; t < std::ssize(limits.tokens); ++t) {
      writer.add_limit(t, factor * limits.tokens[t].*member);
    }
  }

  // Zeros if the problem lacks it.
  Matrix read_state(const std::string& name) const {
    Array state = Array::Zero(sizes_.key_dim, sizes_.value_dim);
    if (layer_.inputs.contains(name)) layer_.inputs.at(name).read(sequence_, head_, state.data());
    return state.matrix();
  }

  void write_state(const std::string& name, int64_t slot, const Matrix& state, StateLimit limit) {
    Output& output = layer_.outputs.at(name);
    Eigen::Map<Array>(output.value(slot, head_).data(), state.rows(), state.cols()) = state.array();
    for (int64_t i = 0; i < state.rows(); ++i) {
      output.limit(slot, head_)[i] = limit.base + limit.share * rms(state.row(i));
    }
  }

  Layer& layer_;
  int64_t sequence_;
  Range rows_;
  int64_t head_;
  int64_t key_head_;
  Reader q_, k_, v_;
  std::optional<Reader> d_o_;
  HeadSizes sizes_;
  Matrix r_, w_;  // A column for each token.
  std::vector<double> outputs_dot_gradients_;
  std::vector<Matrix> checkpoints_;
};

// Takes the gradient of the normed y = x / norm back to x: dx = (dy - y (y . dy)) / norm.
void finish_key_gradient(Layer& layer, const std::string& name, Range rows, int64_t key_head) {
  Output& output = layer.outputs.at("d" + name);
  Reader read(layer, name, rows, key_head);
  const Range slots = layer.rows.slots(rows);
  for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
    double& limit = output.limit(slot, key_head)[0];
    if (layer.l2norm) {
      const Vector& x = read(layer.rows.row(slot) - rows.begin);
      const double norm = l2norm_divisor(x);
      const Vector dy = as_row(output.value(slot, key_head)).transpose();
      as_row(output.value(slot, key_head)) =
          (dy - x * (x.dot(dy) / norm / norm)).transpose() / norm;
      limit /= norm;
    }
    limit += limits::gdn::kGradient * layer.precision.underflow;
  }
}

}  // namespace

Results gdn(const Request& request) {
  const Problem& problem = request.problem;
  const Sequences sequences(problem.layout.lengths);
  const RowSet rows = wanted_rows(request);
  RowSet states(sequences.count());
  if (request.sample) {
    std::vector<int64_t> owners;
    for (const int64_t row : request.sample->rows) owners.push_back(sequences.owner(row));
    states = RowSet(std::move(owners));
  }

  Layer layer(request, rows);
  for (const TensorSpec* spec : problem.outputs()) {
    layer.outputs.try_emplace(spec->name, problem, spec->name, spec->has_tokens() ? rows : states,
                              layer.heads_of(*spec), layer.key_heads);
  }

  // A task owns a key head, so that its group adds to dq and dk in order.
  const int64_t key_heads = std::ssize(layer.key_heads.wanted);
  const int64_t group = layer.heads / layer.key_heads.count;
  run_tasks(states.size() * key_heads, [&](int64_t task) {
    const int64_t sequence = states.row(task / key_heads);
    const int64_t key_head = layer.key_heads.wanted[task % key_heads];
    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
      Head(layer, sequence, sequences[sequence], head).run(task / key_heads);
    }
    if (!problem.gradients) return;
    finish_key_gradient(layer, "q", sequences[sequence], key_head);
    finish_key_gradient(layer, "k", sequences[sequence], key_head);
  });
  return results_of(layer.outputs);
}

}  // namespace seamcheck::reference
