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
  }

  // `rows` lie within `sequence`.
  void run(Range sequence, Range rows) {
    // The sums for the weights need every row.
    if (!dy_ && wanted_.slots(rows).size() == 0) return;
    const Range read{std::max(sequence.begin, rows.begin - taps_ + 1), rows.end};
    Array x = Array::Zero(rows.size() + taps_ - 1, channels_.size());
    x.bottomRows(read.size()) = x_.block(read, channels_);

    const op::Forward f = op::forward(layer_, x);
    const limit::Errors errors = limit::forward_errors(precision_, layer_, x, f);
    add("y", rows, f.y, limit::y_limit(precision_, errors));
    if (!dy_) return;

    const Array dy = dy_->block(rows, channels_);
    const op::Gradients g = op::backward(layer_, x, f, dy);
    const limit::GradientErrors g_errors =
        limit::backward_errors(precision_, layer_, x, errors, dy, g);
    add("dx", read, g.dx, g_errors.dx_limit);
    dweight_ += g.dweight;
    dweight_variance_ += g_errors.dweight_variance;
    dbias_ += g.dbias;
    dbias_variance_ += g_errors.dbias_variance;
  }

  void write_sums() {
    write_sum("dweight", dweight_, dweight_variance_);
    write_sum("dbias", dbias_, dbias_variance_);
  }

 private:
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
    Output& output = outputs_.at(name);
    for (int64_t c = 0; c < sum.cols(); ++c) {
      for (int64_t j = 0; j < sum.rows(); ++j) {
        output.value(0)[(channels_.begin + c) * sum.rows() + j] = sum(j, c);
        output.limit(0)[(channels_.begin + c) * sum.rows() + j] = limits(j, c);
      }
    }
  }

  const Problem& problem_;
  Range channels_;
  const RowSet& wanted_;
  Outputs& outputs_;
  Precision precision_;
  int64_t taps_;
  op::Layer layer_;
  Input x_;
  std::optional<Input> dy_;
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
    outputs.try_emplace(spec->name, problem, spec->name, spec->has_tokens() ? wanted : RowSet(1));
  }

  const std::vector<Range> tasks = split({0, problem.integer("c")}, kChannelsInTask);
  run_tasks(std::ssize(tasks), [&](int64_t task) {
    Channels channels(request, tasks[task], wanted, outputs);
    for (int64_t i = 0; i < sequences.count(); ++i) {
      for (const Range rows : split(sequences[i], kTokensInBlock)) channels.run(sequences[i], rows);
    }
    channels.write_sums();
  });
  return results_of(outputs);
}

}  // namespace seamcheck::reference
