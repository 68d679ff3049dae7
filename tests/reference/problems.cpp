#include "tests/reference/problems.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>

#include "core/text.hpp"
#include "reference/placement.hpp"

namespace seamcheck::reference {
namespace {

void choose_blocks(const Problem& problem, Tensor& blocks, std::mt19937_64& random) {
  const int64_t topk = problem.integer("topk");
  blocks.fill(-1);
  int64_t row = 0;
  for (const int64_t length : problem.layout.lengths) {
    for (int64_t p = 0; p < length; ++p, ++row) {
      std::vector<int> ids((p + 1) / problem.integer("block_size"));
      std::iota(ids.begin(), ids.end(), 0);
      std::shuffle(ids.begin(), ids.end(), random);
      for (int64_t i = 0; i < std::min(topk, std::ssize(ids)); ++i) {
        blocks.set(row * topk + i, ids[i]);
      }
    }
  }
}

void choose_ranges(Tensor& ranges, std::mt19937_64& random) {
  for (int64_t i = 0; i < ranges.size(); i += 2) {
    ranges.set(i, static_cast<double>(random() % 4) - 1);
    ranges.set(i + 1, ranges.get(i) + static_cast<double>(random() % 100));
  }
}

}  // namespace

Problem make_problem(const std::string& words, const std::vector<int64_t>& lengths) {
  Problem problem{.dtype = DType::fp64, .layout = {Format::thd, lengths, lengths}};
  for (const std::string& word : split(words, " ")) {
    const std::vector<std::string> parts = split(word, "=");
    if (problem.op.empty()) {
      problem.op = word;
    } else if (word == "+gradients") {
      problem.gradients = true;
    } else if (word.front() == '+') {
      problem.extras.insert(word.substr(1));
    } else if (parts[0] == "dtype") {
      problem.dtype = parse_dtype(parts[1]);
    } else {
      problem.set(parts[0], parts[1]);
    }
  }
  return problem;
}

TensorMap random_inputs(const Problem& problem, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::normal_distribution<double> normal;
  TensorMap inputs;
  for (const TensorSpec* spec : problem.inputs()) {
    Tensor tensor(problem.dtype_of(*spec), packed_shape(problem, *spec));
    for (int64_t i = 0; i < tensor.size(); ++i) {
      double x = normal(random);
      if (spec->name == "g") x = -0.01 - 0.05 * std::abs(x);
      if (spec->name == "beta") x = 1 / (1 + std::exp(x));
      if (spec->name == "k" && problem.op == "gdn") x /= std::sqrt(problem.real("k"));
      if (spec->name == "positions") x = std::floor(50 * std::abs(x));
      if (spec->name == "axis") x = static_cast<double>(i % problem.integer("axes"));
      if (spec->name == "mask") x = x > -0.5 ? 1 : 0;
      tensor.set(i, x);
    }
    if (spec->name == "key_range") choose_ranges(tensor, random);
    if (spec->name == "blocks") choose_blocks(problem, tensor, random);
    inputs[spec->name] = tensor;
  }
  return inputs;
}

Tensor doubles(const std::vector<double>& values) {
  return {DType::fp64, {std::ssize(values)}, values};
}

Tensor scaled(const Tensor& tensor, double factor) {
  std::vector<double> values = tensor.values();
  for (double& value : values) value *= factor;
  return {tensor.dtype(), tensor.shape(), values};
}

Tensor slice(const Tensor& tensor, int64_t begin, int64_t end) {
  Shape shape = tensor.shape();
  shape[0] = end - begin;
  Tensor part(tensor.dtype(), shape);
  if (part.size() == 0) return part;
  std::memcpy(part.data(), tensor.data() + begin * (part.bytes() / shape[0]), part.bytes());
  return part;
}

double worst_ratio(const Expected& expected, const Tensor& got) {
  const std::vector<double> values = expected.value.values();
  const std::vector<double> limits = expected.limit.values();
  const std::vector<double> others = got.values();
  if (values.size() != others.size()) return std::numeric_limits<double>::infinity();
  double worst = 0;
  for (std::size_t row = 0; row < limits.size(); ++row) {
    const std::size_t width = values.size() / limits.size();
    double squares = 0;
    for (std::size_t i = row * width; i < (row + 1) * width; ++i) {
      if (values[i] != others[i]) squares += std::pow(values[i] - others[i], 2);
    }
    if (squares == 0) continue;
    const double ratio = std::sqrt(squares / static_cast<double>(width)) / limits[row];
    if (std::isnan(ratio)) return std::numeric_limits<double>::infinity();
    worst = std::max(worst, ratio);
  }
  return worst;
}

const std::vector<std::string>& arithmetic_ops() {
  static const std::vector<std::string> ops = {
      "attention hq=4 hkv=2 d=3 dv=2 +gradients",
      "attention hq=3 hkv=3 d=2 causal=1 scale=-0.7 +gradients",
      "attention hq=3 d=2 window_left=2 window_right=1 +gradients",
      "attention hq=4 hkv=2 d=3 softcap=1.5 +sinks +key_range +gradients",
      "attention hq=2 d=2 causal=1 +sinks +gradients",
      "qsa_attention hq=6 d=3 block_size=2 topk=2 softcap=2 +sinks +gradients",
      "rope h=2 d=6 +gradients",
      "rope h=1 d=4 pairs=adjacent factor=1.3 +positions +axis +gradients",
      "qsa_compress di=6 rope_dim=4 block_size=3",
      "qsa_select hi=2 di=4 block_size=2 topk=2",
      "qsa_attention hq=2 d=3 block_size=2 topk=2 +gradients",
      "qsa hq=2 d=3 hi=2 di=4 rope_dim=2 block_size=2 topk=2 +gradients",
      "gdn hk=3 hv=3 k=3 v=2 +gradients",
      "gdn hk=1 hv=2 k=2 v=3 l2norm=1 scale=0.6 +h0 +dht +gradients",
      "gdn hk=1 hv=2 k=3 v=2 l2norm=1 g_per=channel +h0 +dht +gradients",
      "conv1d c=3 w=3 +gradients",
      "conv1d c=2 w=4 activation=silu +bias +gradients"};
  return ops;
}

}  // namespace seamcheck::reference
