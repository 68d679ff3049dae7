// Runs ops/gdn.hpp and its limits, token by token. The backward pass needs every state, so the
// forward pass keeps checkpoints, and the states between two of them are computed again.
#include "reference/ops/gdn.hpp"

#include <algorithm>
#include <cmath>

#include "reference/drivers/tasks.hpp"
#include "reference/drivers/tensors.hpp"
#include "reference/limits/gdn_sizes.hpp"

namespace seamcheck::reference {
namespace {

namespace op = ops::gdn;
namespace limit = limits::gdn;

// What every head shares.
struct Call {
  Call(const Request& request, const RowSet& rows, const RowSet& states)
      : problem(request.problem),
        rows(rows),
        key_heads(request, "hk"),
        group(problem.integer("hv") / key_heads.count),
        scale(problem.real("scale")),
        l2norm(problem.flag("l2norm")),
        gates_channels(problem.word("g_per") == "channel"),
        precision(problem.dtype, request.promises) {
    const auto heads = [&](const TensorSpec* spec) { return problem.integer(spec->dims.front()); };
    for (const TensorSpec* spec : problem.inputs()) {
      inputs.try_emplace(spec->name, request, spec->name, heads(spec));
    }
    for (const TensorSpec* spec : problem.outputs()) {
      outputs.try_emplace(spec->name, problem, spec->name, spec->has_tokens() ? rows : states,
                          heads(spec), key_heads);
    }
  }

  const Problem& problem;
  const RowSet& rows;
  KeyHeads key_heads;
  int64_t group;  // Value heads for each key head.
  double scale;
  bool l2norm;
  bool gates_channels;
  Precision precision;
  std::map<std::string, Input> inputs;
  Outputs outputs;
};

// One value head of one sequence.
class Head {
 public:
  Head(Call& call, int64_t sequence, Range rows, int64_t head)
      : call_(call),
        rows_(rows),
        head_(head),
        key_head_(head / call.group),
        // This holds the fewest states at once, until they would outgrow the cache.
        segments_(split({0, rows.size()}, std::clamp<int64_t>(std::sqrt(rows.size()), 1, 64))),
        state_(read_state("h0", sequence)),
        gradient_(read_state("dht", sequence)),
        sizes_(rows.size(), state_, gradient_) {
    if (call.gates_channels && call.problem.gradients) {
      sizes_.record_channels(state_, gradient_, call.problem.real("g_floor") < 0);
    }
  }

  // `state_slot` is the sequence's place in ht and dh0.
  void run(int64_t state_slot) {
    forward();
    if (call_.problem.gradients) backward();
    const limit::HeadLimits limits =
        limit::head_limits(sizes_.sizes(), call_.precision, call_.problem.gradients);
    write_state("ht", state_slot, state_, limits.ht);
    write_state("dh0", state_slot, gradient_, limits.dh0);
    for (int64_t t = 0; t < rows_.size(); ++t) write_limits(t, limits);
  }

 private:
  void forward() {
    for (const Range segment : segments_) {
      if (call_.problem.gradients) checkpoints_.push_back(state_);
      for (int64_t t = segment.begin; t < segment.end; ++t) {
        const op::Token x = token(t);
        const op::Step y = op::forward(state_, x);
        sizes_.forward(t, x, y, state_);
        if (const auto slot = slot_of(t)) output("o").value(*slot, head_) = y.o.array();
      }
    }
  }

  void backward() {
    std::vector<Matrix> states(segments_.empty() ? 0 : segments_.front().size() + 1);
    for (int64_t n = std::ssize(segments_) - 1; n >= 0; --n) {
      const Range segment = segments_[n];
      std::vector<op::Token> tokens;
      std::vector<op::Step> steps;
      states[0] = checkpoints_[n];
      for (int64_t i = 0; i < segment.size(); ++i) {
        tokens.push_back(token(segment.begin + i));
        states[i + 1] = states[i];
        steps.push_back(op::forward(states[i + 1], tokens[i]));
      }
      for (int64_t i = segment.size() - 1; i >= 0; --i) {
        const int64_t t = segment.begin + i;
        const Vector d_o = read("do", t, head_);
        const op::Gradients g =
            op::backward(gradient_, tokens[i], steps[i], states[i], states[i + 1], d_o);
        sizes_.backward(t, d_o, g);
        write_gradients(t, g);
      }
    }
  }

  op::Token token(int64_t t) const {
    const auto normed = [&](const std::string& name) {
      const Vector x = read(name, t, key_head_);
      return call_.l2norm ? op::l2norm(x) : x;
    };
    const auto scalar = [&](const std::string& name) {
      return call_.inputs.at(name).scalar(rows_.begin + t, head_);
    };
    return {
        call_.scale * normed("q"), normed("k"), read("v", t, head_),
        call_.gates_channels ? read("g", t, head_) : Vector::Constant(state_.rows(), scalar("g")),
        scalar("beta")};
  }

  void write_gradients(int64_t t, const op::Gradients& g) {
    const auto slot = slot_of(t);
    if (!slot) return;
    const auto before_norm = [&](const std::string& name, const Vector& dy) {
      return call_.l2norm ? op::l2norm_backward(read(name, t, key_head_), dy) : dy;
    };
    output("dq").value(*slot, key_head_) += before_norm("q", call_.scale * g.dq).array();
    output("dk").value(*slot, key_head_) += before_norm("k", g.dk).array();
    output("dv").value(*slot, head_) = g.dv.array();
    output("dg").value(*slot, head_) =
        call_.gates_channels ? Row(g.dg) : Row::Constant(1, g.dg.sum());
    output("dbeta").value(*slot, head_)[0] = g.dbeta;
  }

  void write_limits(int64_t t, const limit::HeadLimits& all) {
    const limit::TokenLimits& limits = all.tokens[t];
    const auto slot = slot_of(t);
    if (!slot) return;
    output("o").limit(*slot, head_)[0] = limits.o;
    if (!call_.problem.gradients) return;
    output("dv").limit(*slot, head_)[0] = limits.dv;
    output("dg").limit(*slot, head_) =
        call_.gates_channels ? Row(all.channel_dg.row(t)) : Row::Constant(1, limits.dg);
    output("dbeta").limit(*slot, head_)[0] = limits.dbeta;

    const auto add_to_key_head = [&](const std::string& name, double of_normed) {
      const double norm = call_.l2norm ? op::l2norm_divisor(read(name, t, key_head_)) : 1;
      double& total = output("d" + name).limit(*slot, key_head_)[0];
      limit::add_head(total, of_normed / norm);
      if ((head_ + 1) % call_.group == 0) total += limit::key_underflow(call_.precision);
    };
    add_to_key_head("q", std::abs(call_.scale) * limits.dq);
    add_to_key_head("k", limits.dk);
  }

  // Zeros if the problem lacks it.
  Matrix read_state(const std::string& name, int64_t sequence) const {
    const int64_t k = call_.inputs.at("k").width();
    const int64_t v = call_.inputs.at("v").width();
    if (!call_.inputs.contains(name)) return Matrix::Zero(k, v);
    const Vector entries = call_.inputs.at(name).vector(sequence, head_);
    return Eigen::Map<const Array>(entries.data(), k, v);
  }

  void write_state(const std::string& name, int64_t slot, const Matrix& state,
                   const limit::StateLimit& state_limit) {
    if (!call_.outputs.contains(name)) return;
    const Array rows = state;
    output(name).value(slot, head_) = Eigen::Map<const Row>(rows.data(), rows.size());
    output(name).limit(slot, head_) = limit::row_limits(state_limit, rows);
  }

  Vector read(const std::string& name, int64_t t, int64_t head) const {
    return call_.inputs.at(name).vector(rows_.begin + t, head);
  }
  Output& output(const std::string& name) { return call_.outputs.at(name); }
  std::optional<int64_t> slot_of(int64_t t) const { return call_.rows.slot(rows_.begin + t); }

  Call& call_;
  Range rows_;
  int64_t head_;
  int64_t key_head_;
  std::vector<Range> segments_;  // Each starts at a checkpoint.
  Matrix state_;
  Matrix gradient_;
  limit::SizeRecorder sizes_;
  std::vector<Matrix> checkpoints_;
};

}  // namespace

Results gdn(const Request& request) {
  const Sequences sequences(request.problem.layout.lengths);
  const RowSet rows = wanted_rows(request);
  RowSet states(sequences.count());
  if (request.sample) {
    std::vector<int64_t> owners;
    for (const int64_t row : request.sample->rows) owners.push_back(sequences.owner(row));
    for (int64_t i = 0; i < sequences.count(); ++i) {
      if (sequences[i].size() == 0) owners.push_back(i);  // It has a state, but no row to sample.
    }
    states = RowSet(std::move(owners));
  }

  // A task owns a key head, so that its group adds to dq and dk in order.
  Call call(request, rows, states);
  const int64_t key_heads = std::ssize(call.key_heads.wanted);
  run_tasks(states.size() * key_heads, [&](int64_t task) {
    const int64_t sequence = states.row(task / key_heads);
    const int64_t key_head = call.key_heads.wanted[task % key_heads];
    for (int64_t head = key_head * call.group; head < (key_head + 1) * call.group; ++head) {
      Head(call, sequence, sequences[sequence], head).run(task / key_heads);
    }
  });
  return results_of(call.outputs);
}

}  // namespace seamcheck::reference
