// z[p] = bias + sum_j weight[j] x[p - W + 1 + j], with zeros before the sequence; y = act(z).
// With dz = dy act'(z):
//
//   dx[p] = sum_j weight[j] dz[p + W - 1 - j]    dweight[j] = sum_p dz[p] x[p - W + 1 + j]
//   dbias = sum_p dz[p]
//
// Channels are independent, so a task takes some of them through every sequence in order.
#include <algorithm>

#include "reference/algebra.hpp"
#include "reference/limits.hpp"
#include "reference/rows.hpp"

namespace seamcheck::reference {
namespace {

constexpr int64_t kChannelsAtOnce = 64;
constexpr int64_t kTokensAtOnce = 128;
constexpr double kFactor = limits::conv1d::kOutput;

// Values, and how far one rounding at each step would move them.
struct Rounded {
  Array value;
  Array error;
};

struct Activation {
  Rounded y;
  Rounded slope;
};

Activation identity(const Rounded& z) {
  const Array zeros = Array::Zero(z.value.rows(), z.value.cols());
  return {z, {zeros + 1, zeros}};
}

Activation silu(const Rounded& z, const Precision& precision) {
  const Array sigmoid = 1 / (1 + (-z.value).min(300.0).exp());
  const Array y = z.value * sigmoid;
  const Array slope = sigmoid + y * (1 - sigmoid);
  // Bounds on the first two derivatives, without their zeros.
  const Array steepness = sigmoid + y.abs() * (1 - sigmoid);
  const Array curvature = sigmoid * (1 - sigmoid) * (2 + z.value.abs());
  const Array flushed = limits::kNegligibleWeight * (1 + z.value.abs());
  // A large z magnifies the rounding of 1 - sigmoid.
  const Array cancelled = precision.w * y.abs();
  return {{y, steepness * z.error + precision.unit(1) * y.abs() + flushed},
          {slope, curvature * z.error + precision.unit(1) * steepness + cancelled + flushed}};
}

class Channels {
 public:
  Channels(const Request& request, Range channels, const RowSet& wanted,
           std::map<std::string, Output>& outputs)
      : request_(request),
        channels_(channels),
        wanted_(wanted),
        outputs_(outputs),
        precision_(request.problem.dtype),
        taps_(request.problem.integer("w")),
        has_silu_(request.problem.word("activation") == "silu"),
        x_(request, "x"),
        weight_(taps_, channels.size()),
        bias_(Row::Zero(channels.size())),
        sums_(Array::Zero(taps_ + 1, channels.size())),
        variances_(sums_) {
    const Input weight(request, "weight");
    for (int64_t c = 0; c < channels.size(); ++c) {
      for (int64_t j = 0; j < taps_; ++j) {
        const int64_t element = (channels.begin + c) * taps_ + j;
        weight.read(0, 0, {element, element + 1}, &weight_(j, c));
      }
    }
    if (request.problem.extras.contains("bias")) {
      Input(request, "bias").read(0, 0, channels, bias_.data());
    }
    if (request.problem.gradients) dy_.emplace(request, "dy");
  }

  // `rows` lie within `sequence`.
  void convolve(Range sequence, Range rows) {
    // The sums for the weights need every row.
    if (!dy_ && wanted_.slots(rows).size() == 0) return;
    const int64_t n = rows.size();
    const int64_t extended = dy_ ? n + taps_ - 1 : n;  // dx needs the next rows' dz.
    const Array x = read(x_, sequence, {rows.begin - taps_ + 1, rows.begin + extended});

    Rounded z = slide(weight_, {x, precision_.unit(taps_) * x.abs()}, extended);
    z.value.rowwise() += bias_;
    z.error.rowwise() += precision_.unit(taps_) * bias_.abs();
    const Activation activation = has_silu_ ? silu(z, precision_) : identity(z);
    write("y", rows, activation.y);
    if (!dy_) return;

    const Array dy = read(*dy_, sequence, {rows.begin, rows.begin + extended});
    Rounded dz{dy * activation.slope.value, dy.abs() * activation.slope.error};
    dz.error += precision_.unit(taps_) * dz.value.abs() + precision_.underflow;
    if (wanted_.slots(rows).size() > 0) {
      write("dx", rows, slide(weight_.colwise().reverse(), dz, n));
    }
    for (int64_t p = 0; p < n; ++p) {
      for (int64_t j = 0; j < taps_; ++j) {
        sums_.row(j) += dz.value.row(p) * x.row(p + j);
        variances_.row(j) += (dz.error.row(p) * x.row(p + j)).square();
      }
      sums_.row(taps_) += dz.value.row(p);
      variances_.row(taps_) += dz.error.row(p).square();
    }
  }

  void write_weight_gradients() {
    const int64_t tokens = request_.problem.layout.tokens();
    // Partial sums are as large as the terms' root-sum-square, even where the total is not.
    const double unit = precision_.unit(tokens);
    const Array limit = kFactor * (unit / precision_.unit(taps_) * variances_.sqrt() +
                                   unit * sums_.abs() + precision_.underflow);
    const auto store = [&](const std::string& name, int64_t first, int64_t count) {
      if (!outputs_.contains(name)) return;
      Output& output = outputs_.at(name);
      for (int64_t c = 0; c < channels_.size(); ++c) {
        for (int64_t j = 0; j < count; ++j) {
          output.value(0)[(channels_.begin + c) * count + j] = sums_(first + j, c);
          output.limit(0)[(channels_.begin + c) * count + j] = limit(first + j, c);
        }
      }
    };
    store("dweight", 0, taps_);
    store("dbias", taps_, 1);
  }

 private:
  // result[p] = sum_j weight[j] x[p + j]
  Rounded slide(const Array& weight, const Rounded& x, int64_t rows) const {
    Rounded result{Array::Zero(rows, weight.cols()),
                   Array::Constant(rows, weight.cols(), precision_.underflow)};
    for (int64_t p = 0; p < rows; ++p) {
      for (int64_t j = 0; j < taps_; ++j) {
        result.value.row(p) += weight.row(j) * x.value.row(p + j);
        result.error.row(p) += weight.row(j).abs() * x.error.row(p + j);
      }
    }
    return result;
  }

  // Zeros outside the sequence.
  Array read(const Input& input, Range sequence, Range rows) const {
    Array values = Array::Zero(rows.size(), channels_.size());
    const int64_t end = std::min(rows.end, sequence.end);
    for (int64_t row = std::max(rows.begin, sequence.begin); row < end; ++row) {
      input.read(row, 0, channels_, values.row(row - rows.begin).data());
    }
    return values;
  }

  void write(const std::string& name, Range rows, const Rounded& result) {
    Output& output = outputs_.at(name);
    const Range slots = wanted_.slots(rows);
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      const int64_t p = wanted_.row(slot) - rows.begin;
      as_row(output.value(slot).subspan(channels_.begin, channels_.size())) = result.value.row(p);
      as_row(output.limit(slot).subspan(channels_.begin, channels_.size())) =
          kFactor * (result.error.row(p) + precision_.underflow);
    }
  }

  const Request& request_;
  Range channels_;
  const RowSet& wanted_;
  std::map<std::string, Output>& outputs_;
  Precision precision_;
  int64_t taps_;
  bool has_silu_;
  Input x_;
  std::optional<Input> dy_;
  Array weight_;  // A row for each tap.
  Row bias_;
  Array sums_;  // dweight, a row for each tap, and then dbias.
  Array variances_;
};

}  // namespace

Results conv1d(const Request& request) {
  const Problem& problem = request.problem;
  const Sequences sequences(problem.layout.lengths);
  const RowSet wanted = wanted_rows(request);
  std::map<std::string, Output> outputs;
  for (const TensorSpec* spec : problem.outputs()) {
    outputs.try_emplace(spec->name, problem, spec->name, spec->has_tokens() ? wanted : RowSet(1));
  }

  const int64_t channels = problem.integer("c");
  run_tasks((channels + kChannelsAtOnce - 1) / kChannelsAtOnce, [&](int64_t task) {
    const int64_t first = task * kChannelsAtOnce;
    Channels part(request, {first, std::min(first + kChannelsAtOnce, channels)}, wanted, outputs);
    for (int64_t i = 0; i < sequences.count(); ++i) {
      const Range sequence = sequences[i];
      for (int64_t row = sequence.begin; row < sequence.end; row += kTokensAtOnce) {
        part.convolve(sequence, {row, std::min(row + kTokensAtOnce, sequence.end)});
      }
    }
    part.write_weight_gradients();
  });
  return results_of(outputs);
}

}  // namespace seamcheck::reference
