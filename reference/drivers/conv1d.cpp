// Runs ops/conv1d.hpp and its limits. Channels are independent, so a task takes some of them
// through every sequence in order, a block of tokens at a time.
#include "reference/ops/conv1d.hpp"

#include <algorithm>

#include "reference/drivers/tasks.hpp"
#include "reference/drivers/tensors.hpp"
#include "reference/limits/conv1d.hpp"

namespace seamcheck::reference {
namespace {

namespace op = ops::conv1d;
namespace limit = limits::conv1d;

constexpr int64_t kChannelsInTask = 64;
constexpr int64_t kTokensInBlock = 128;

class Channels {
 public:
  Channels(const Request& request, Range channels, const RowSet& wanted, Outputs& outputs)
      : problem_(request.problem),
        channels_(channels),
        wanted_(wanted),
        outputs_(outputs),
        precision_(problem_.dtype, request.promises),
        taps_(problem_.integer("w")),
        cached_(taps_ - 1),
        x_(request, "x"),
        dweight_(Array::Zero(taps_, channels.size())),
        dweight_variance_(dweight_),
        dbias_(Row::Zero(channels.size())),
        dbias_variance_(dbias_) {
    const int64_t row = 0;
    const Input weight(request, "weight", problem_.integer("c"));
    layer_.weight = weight.gather({&row, 1}, channels).transpose();
    layer_.bias = Row::Zero(channels.size());
    if (problem_.extras.contains("bias")) {
      layer_.bias = Input(request, "bias").block({0, 1}, channels);
    }
    layer_.silu = problem_.word("activation") == "silu";
    if (problem_.gradients) dy_.emplace(request, "dy");
    for (const TensorSpec* spec : problem_.inputs()) {
      if (spec->axis != Axis::sequence) continue;
      caches_.try_emplace(spec->name, request, spec->name, problem_.integer("c"));
    }
  }

  void run(int64_t number, Range rows) {
    const Sequence sequence{number, rows, read_cache("x0", number)};
    for (const Range block : split(rows, kTokensInBlock)) run_block(sequence, block);

    const Range last{rows.end - cached_, rows.end};
    const Array none = Array::Zero(cached_, channels_.size());
    if (outputs_.contains("xt")) add_by_channel("xt", number, read_x(sequence, last), none);
    if (caches_.contains("dxt")) {
      const Array dxt = read_cache("dxt", number);
      add_dx(sequence, last, dxt, limit::dxt_limit(precision_, dxt));
    }
    if (outputs_.contains("dx0")) {
      const Row floor = limit::kOutput * limit::dx_underflow(precision_, layer_);
      add_by_channel("dx0", number, none, none.rowwise() + floor);
    }
  }

  void write_sums() {
    write_sum("dweight", dweight_, dweight_variance_);
    write_sum("dbias", dbias_, dbias_variance_);
  }

 private:
  struct Sequence {
    int64_t number;
    Range rows;
    Array x0;
  };

  void run_block(const Sequence& sequence, Range rows) {
    // The sums for the weights need every row.
    if (!dy_ && wanted_.slots(rows).size() == 0) return;
    const Range window{rows.begin - cached_, rows.end};
    const Array x = read_x(sequence, window);

    const op::Forward f = op::forward(layer_, x);
    const limit::Errors errors = limit::forward_errors(precision_, layer_, x, f);
    add("y", rows, f.y, limit::y_limit(precision_, errors));
    if (!dy_) return;

    const Array dy = dy_->block(rows, channels_);
    const op::Gradients g = op::backward(layer_, x, f, dy);
    const limit::GradientErrors g_errors =
        limit::backward_errors(precision_, layer_, x, errors, dy, g);
    add_dx(sequence, window, g.dx, g_errors.dx_limit);
    dweight_ += g.dweight;
    dweight_variance_ += g_errors.dweight_variance;
    dbias_ += g.dbias;
    dbias_variance_ += g_errors.dbias_variance;
  }

  // A row for each token. Zeros if the problem lacks it.
  Array read_cache(const std::string& name, int64_t sequence) const {
    if (!caches_.contains(name)) return Array::Zero(cached_, channels_.size());
    return caches_.at(name).gather({&sequence, 1}, channels_).transpose();
  }

  // How many of `rows` lie before the sequence's start, and so stand for the last rows of x0.
  static int64_t rows_in_cache(const Sequence& sequence, Range rows) {
    return std::max<int64_t>(sequence.rows.begin - rows.begin, 0);
  }

  Array read_x(const Sequence& sequence, Range rows) const {
    const int64_t old = rows_in_cache(sequence, rows);
    Array x(rows.size(), channels_.size());
    x.topRows(old) = sequence.x0.bottomRows(old);
    x.bottomRows(rows.size() - old) = x_.block({rows.begin + old, rows.end}, channels_);
    return x;
  }

  void add_dx(const Sequence& sequence, Range rows, const Array& values, const Array& limits) {
    const int64_t old = rows_in_cache(sequence, rows);
    add("dx", {rows.begin + old, rows.end}, values, limits);
    if (!outputs_.contains("dx0")) return;
    const auto as_cache = [&](const Array& of_rows) {
      Array cache = Array::Zero(cached_, channels_.size());
      cache.bottomRows(old) = of_rows.topRows(old);
      return cache;
    };
    add_by_channel("dx0", sequence.number, as_cache(values), as_cache(limits));
  }

  // The last rows of `values` and `limits` are those of `rows`.
  void add(const std::string& name, Range rows, const Array& values, const Array& limits) {
    Output& output = outputs_.at(name);
    const Range slots = wanted_.slots(rows);
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      const int64_t i = values.rows() - (rows.end - wanted_.row(slot));
      output.value(slot).segment(channels_.begin, channels_.size()) += values.row(i);
      output.limit(slot).segment(channels_.begin, channels_.size()) += limits.row(i);
    }
  }

  void write_sum(const std::string& name, const Array& sum, const Array& variance) {
    if (!outputs_.contains(name)) return;
    const Array limits =
        limit::sum_limit(precision_, taps_, problem_.layout.tokens(), sum, variance);
    add_by_channel(name, 0, sum, limits);
  }

  // To an output whose axes are the other way round: channels first.
  void add_by_channel(const std::string& name, int64_t slot, const Array& values,
                      const Array& limits) {
    Output& output = outputs_.at(name);
    for (int64_t c = 0; c < values.cols(); ++c) {
      for (int64_t j = 0; j < values.rows(); ++j) {
        output.value(slot)[(channels_.begin + c) * values.rows() + j] += values(j, c);
        output.limit(slot)[(channels_.begin + c) * values.rows() + j] += limits(j, c);
      }
    }
  }

  const Problem& problem_;
  Range channels_;
  const RowSet& wanted_;
  Outputs& outputs_;
  Precision precision_;
  int64_t taps_;
  int64_t cached_;  // Tokens in a cache.
  op::Layer layer_;
  Input x_;
  std::optional<Input> dy_;
  std::map<std::string, Input> caches_;
  Array dweight_, dweight_variance_;
  Row dbias_, dbias_variance_;
};

}  // namespace

Results conv1d(const Request& request) {
  const Problem& problem = request.problem;
  const Sequences sequences(problem.layout.lengths);
  const RowSet wanted = wanted_rows(request);
  Outputs outputs;
  for (const TensorSpec* spec : problem.outputs()) {
    const RowSet all(spec->axis == Axis::sequence ? sequences.count() : 1);
    outputs.try_emplace(spec->name, problem, spec->name, spec->has_tokens() ? wanted : all);
  }

  const std::vector<Range> tasks = split({0, problem.integer("c")}, kChannelsInTask);
  run_tasks(std::ssize(tasks), [&](int64_t task) {
    Channels channels(request, tasks[task], wanted, outputs);
    for (int64_t i = 0; i < sequences.count(); ++i) channels.run(i, sequences[i]);
    channels.write_sums();
  });
  return results_of(outputs);
}

}  // namespace seamcheck::reference
