// A block's key is the mean of its tokens' keys, RMS-normed with gain 1 + weight. Then each channel
// pair (i, i + rope_dim / 2) is rotated by p * rope_theta^(-2i / rope_dim), where p is the block's
// first position.
#include <algorithm>

#include "reference/qsa.hpp"

namespace seamcheck::reference {

Sequences block_sequences(const Problem& problem) {
  const int64_t block_size = problem.integer("block_size");
  std::vector<int64_t> blocks = problem.layout.lengths;
  for (int64_t& count : blocks) count /= block_size;
  return Sequences(blocks);
}

NormAndRotation::NormAndRotation(const Request& request, const std::string& weight)
    : precision_(request.problem.dtype),
      block_size_(request.problem.integer("block_size")),
      eps_(request.problem.real("eps")),
      weight_(request.problem.integer("di")),
      frequencies_(request.problem.integer("rope_dim") / 2) {
  Input(request, weight).read(0, 0, weight_.data());
  const double theta = request.problem.real("rope_theta");
  const auto pairs = static_cast<double>(frequencies_.size());
  for (int64_t i = 0; i < frequencies_.size(); ++i) {
    frequencies_[i] = std::pow(theta, -static_cast<double>(i) / pairs);
  }
}

Vectors NormAndRotation::operator()(const Array& x, const Array& magnitude,
                                    int64_t position) const {
  const double unit = precision_.unit(x.cols());
  Array y(x.rows(), x.cols());
  Array error(x.rows(), x.cols());
  for (int64_t row = 0; row < x.rows(); ++row) {
    // Without eps, a row of zeros stays zero.
    const double norm = std::max(std::sqrt(x.row(row).square().mean() + eps_), 1e-300);
    y.row(row) = x.row(row) / norm * (1 + weight_);
    error.row(row) = (unit * magnitude.row(row) + precision_.underflow) / norm *
                     (1 + weight_).abs().max(weight_.abs());
  }

  const int64_t pairs = frequencies_.size();
  for (int64_t i = 0; i < pairs; ++i) {
    const double angle = static_cast<double>(position) * frequencies_[i];
    const double cos = std::cos(angle);
    const double sin = std::sin(angle);
    const double angle_error =
        precision_.w *
        (limits::kSteps + angle * (limits::qsa::kAngle + std::abs(std::log(frequencies_[i]))));
    for (int64_t row = 0; row < x.rows(); ++row) {
      const double a = y(row, i);
      const double b = y(row, i + pairs);
      y(row, i) = a * cos - b * sin;
      y(row, i + pairs) = b * cos + a * sin;

      const double a_error = error(row, i);
      const double b_error = error(row, i + pairs);
      const double turned = std::min(angle_error, 1.0) * std::hypot(a, b);
      error(row, i) = a_error * std::abs(cos) + b_error * std::abs(sin) + turned;
      error(row, i + pairs) = b_error * std::abs(cos) + a_error * std::abs(sin) + turned;
    }
  }
  return {y, limits::qsa::kNormAndRotation * (error + precision_.underflow)};
}

Vectors NormAndRotation::compress(const Input& keys, int64_t first_row, Range ids) const {
  Vectors blocks{Array(ids.size(), keys.width()), Array(ids.size(), keys.width())};
  for (int64_t id = ids.begin; id < ids.end; ++id) {
    const int64_t position = id * block_size_;
    Array k(block_size_, keys.width());
    for (int64_t i = 0; i < block_size_; ++i) {
      keys.read(first_row + position + i, 0, k.row(i).data());
    }
    // A partial sum may be rounded, as where a block straddles ranks.
    const Array mean = k.colwise().mean();
    const Array partial = k.square().colwise().sum().sqrt() / static_cast<double>(block_size_);
    const Vectors block = (*this)(mean, mean.abs().max(partial), position);
    blocks.value.row(id - ids.begin) = block.value;
    blocks.limit.row(id - ids.begin) = block.limit;
  }
  return blocks;
}

Results qsa_compress(const Request& request) {
  const Problem& problem = request.problem;
  const Sequences tokens(problem.layout.lengths);
  const Sequences blocks = block_sequences(problem);

  RowSet wanted(blocks.total());
  if (request.sample) {
    // Each sampled token's own block, or the last one before it.
    const int64_t block_size = problem.integer("block_size");
    std::vector<int64_t> rows;
    for (const int64_t row : request.sample->rows) {
      const int64_t sequence = tokens.owner(row);
      const int64_t id =
          std::min((row - tokens[sequence].begin) / block_size, blocks[sequence].size() - 1);
      if (id >= 0) rows.push_back(blocks[sequence].begin + id);
    }
    wanted = RowSet(std::move(rows));
  }

  const Input keys(request, "k");
  const NormAndRotation norm(request, "weight");
  Output output(problem, "k_blocks", wanted);
  run_tasks(wanted.size(), [&](int64_t slot) {
    const int64_t sequence = blocks.owner(wanted.row(slot));
    const int64_t id = wanted.row(slot) - blocks[sequence].begin;
    const Vectors block = norm.compress(keys, tokens[sequence].begin, {id, id + 1});
    as_row(output.value(slot)) = block.value.row(0);
    as_row(output.limit(slot)) = block.limit.row(0);
  });
  return {{"k_blocks", output.expected()}};
}

}  // namespace seamcheck::reference
