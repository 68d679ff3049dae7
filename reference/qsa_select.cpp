// Position p has n = floor((p + 1) / block_size) candidate blocks, scored
// Di^-1/2 sum_h max(0, q_h . k_b), and keeps the best min(topk, n).
//
// Another selection is right if its structure is, and if no block that it drops beats one that it
// keeps by more than the slack of their two scores.
#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <memory>
#include <numeric>

#include "reference/qsa.hpp"

namespace seamcheck::reference {
namespace {

struct Scores {
  Row value;
  Row slack;
};

struct Choice {
  std::vector<int32_t> ids;  // Ascending.
  double slack = 0;          // Between the worst block kept and the best one dropped.
};

class Selector {
 public:
  Selector(const Request& request, const Indexer& indexer, const RowSet& wanted)
      : sequences_(request.problem.layout.lengths),
        precision_(request.problem.dtype),
        block_size_(request.problem.integer("block_size")),
        topk_(request.problem.integer("topk")),
        query_(indexer.query) {
    std::vector<int64_t> scored;
    for (int64_t i = 0; i < sequences_.count(); ++i) {
      if (sequences_[i].size() / block_size_ <= topk_) continue;
      if (wanted.slots(sequences_[i]).size() == 0) continue;
      scored.push_back(i);
      keys_.try_emplace(i);
    }
    run_tasks(std::ssize(scored), [&](int64_t i) {
      Keys& keys = keys_.at(scored[i]);
      keys.vectors = indexer.keys(scored[i]);
      keys.norms = keys.vectors.value.square().rowwise().sum().sqrt().transpose();
      if (keys.vectors.limit.size() == 0) return;
      keys.squares = {keys.vectors.value.square(), keys.vectors.limit.square()};
    });
  }

  // Among equal scores the lower id wins.
  Choice choose(int64_t row) const {
    Choice choice;
    choice.ids.resize(candidates(row));
    std::iota(choice.ids.begin(), choice.ids.end(), 0);
    if (candidates(row) <= topk_) return choice;

    const Scores scores = score(row);
    const auto better = [&](int32_t a, int32_t b) {
      return scores.value[a] != scores.value[b] ? scores.value[a] > scores.value[b] : a < b;
    };
    const auto cut = choice.ids.begin() + topk_;
    std::nth_element(choice.ids.begin(), cut, choice.ids.end(), better);
    const int32_t worst_kept = *std::max_element(choice.ids.begin(), cut, better);
    choice.slack = scores.slack[worst_kept] + scores.slack[*cut];
    choice.ids.resize(topk_);
    std::ranges::sort(choice.ids);
    return choice;
  }

  // `best`, if not empty, is this row's own choice: a row that agrees needs no scores.
  SelectionVerdict judge(int64_t row, std::span<const int32_t> ids,
                         std::span<const int32_t> best) const {
    constexpr double kWrong = std::numeric_limits<double>::infinity();
    const int64_t n = candidates(row);
    std::vector<bool> kept(n);
    int64_t count = 0;
    for (const int32_t id : ids) {
      if (id == -1) continue;
      if (id < 0 || id >= n) {
        return {kWrong, fmt::format("lists block {}, but has {} complete blocks", id, n)};
      }
      if (kept[id]) return {kWrong, fmt::format("lists block {} twice", id)};
      kept[id] = true;
      ++count;
    }
    if (count != std::min(n, topk_)) {
      return {kWrong, fmt::format("keeps {} blocks, not {}", count, std::min(n, topk_))};
    }
    if (n <= topk_) return {};
    if (!best.empty() && std::ranges::all_of(best, [&](int32_t id) { return kept[id]; })) return {};
    return compare(score(row), kept);
  }

 private:
  struct Keys {
    Vectors vectors;
    Vectors squares;
    Row norms;
  };

  int64_t position(int64_t row) const { return row - sequences_[sequences_.owner(row)].begin; }
  int64_t candidates(int64_t row) const { return (position(row) + 1) / block_size_; }

  Scores score(int64_t row) const {
    const Keys& keys = keys_.at(sequences_.owner(row));
    const Vectors q = query_(row, position(row));
    const int64_t n = candidates(row);
    const int64_t heads = q.value.rows();
    const auto dots_with = [&](const Array& a, const Array& b) {
      Array dots(heads, n);
      times_transpose(dots, a, b.topRows(n));
      return dots;
    };
    const Array dots = dots_with(q.value, keys.vectors.value);
    Array operand_variance = Array::Zero(heads, n);
    if (q.limit.size() > 0) {
      operand_variance = dots_with(q.limit.square(), keys.squares.value) +
                         dots_with(q.value.square(), keys.squares.limit);
      operand_variance *= limits::qsa::kOperandShare * limits::qsa::kOperandShare;
    }

    const double unit = limits::qsa::kScore * precision_.accumulated(q.value.cols());
    const Column q_norms = q.value.square().rowwise().sum().sqrt();
    Scores scores{Row::Zero(n), Row::Zero(n)};
    for (int64_t b = 0; b < n; ++b) {
      double variance = 0;
      for (int64_t h = 0; h < heads; ++h) {
        scores.value[b] += std::max(0.0, dots(h, b));
        const double error = unit * q_norms[h] * keys.norms[b];
        // A head that is negative by more than its error gives exactly 0.
        if (dots(h, b) + error + std::sqrt(operand_variance(h, b)) <= 0) continue;
        scores.slack[b] += error;
        variance += operand_variance(h, b);
      }
      scores.slack[b] += std::sqrt(variance);
    }
    const double scale = 1 / std::sqrt(static_cast<double>(q.value.cols()));
    return {scale * scores.value, scale * scores.slack};
  }

  // The surest winner among the dropped blocks against the surest loser among the kept ones.
  static SelectionVerdict compare(const Scores& scores, const std::vector<bool>& kept) {
    const Row least = scores.value - scores.slack;
    const Row most = scores.value + scores.slack;
    int64_t winner = -1;
    int64_t loser = -1;
    for (int64_t b = 0; b < scores.value.size(); ++b) {
      if (kept[b] && (loser < 0 || most[b] < most[loser])) loser = b;
      if (!kept[b] && (winner < 0 || least[b] > least[winner])) winner = b;
    }
    const double lead = scores.value[winner] - scores.value[loser];
    if (lead <= 0) return {};
    const double slack = scores.slack[winner] + scores.slack[loser];
    if (lead <= slack) return {lead / slack, ""};
    return {lead / slack,
            fmt::format("drops block {} (score {:.8g}) but keeps block {} (score {:.8g}); rounding "
                        "explains a gap of {:.3g} at most",
                        winner, scores.value[winner], loser, scores.value[loser], slack)};
  }

  Sequences sequences_;
  Precision precision_;
  int64_t block_size_;
  int64_t topk_;
  std::function<Vectors(int64_t, int64_t)> query_;
  std::map<int64_t, Keys> keys_;  // Of the wanted sequences that exceed the budget.
};

}  // namespace

Selected select_blocks(const Request& request, const Indexer& indexer) {
  const auto wanted = std::make_shared<const RowSet>(wanted_rows(request));
  const auto selector = std::make_shared<const Selector>(request, indexer, *wanted);
  const int64_t topk = request.problem.integer("topk");

  Tensor ids(DType::int32, {wanted->size(), topk});
  Tensor slack(DType::fp64, {wanted->size()});
  std::ranges::fill(ids.as<int32_t>(), -1);
  run_tasks(wanted->size(), [&](int64_t slot) {
    const Choice choice = selector->choose(wanted->row(slot));
    std::ranges::copy(choice.ids, ids.as<int32_t>().begin() + slot * topk);
    slack.as<double>()[slot] = choice.slack;
  });

  // Empty for a row that was not wanted.
  const auto chosen = [wanted, ids, topk](int64_t row) {
    const auto slot = wanted->slot(row);
    return slot ? ids.as<int32_t>().subspan(*slot * topk, topk) : std::span<const int32_t>();
  };
  Selected selected{.blocks = {ids, slack, wanted->listed()}};
  selected.blocks.judge_selection = [selector, chosen](int64_t row, std::span<const int32_t> got) {
    return selector->judge(row, got, chosen(row));
  };
  selected.ids = [selector, chosen](int64_t row) {
    const auto known = chosen(row);
    if (!known.empty()) return std::vector<double>(known.begin(), known.end());
    const Choice choice = selector->choose(row);
    return std::vector<double>(choice.ids.begin(), choice.ids.end());
  };
  return selected;
}

Results qsa_select(const Request& request) {
  const int64_t heads = request.problem.integer("hi");
  const Sequences blocks = block_sequences(request.problem);
  const Input k(request, "k_blocks");
  Indexer indexer;
  indexer.keys = [&](int64_t sequence) {
    Array keys(blocks[sequence].size(), k.width());
    for (int64_t b = 0; b < keys.rows(); ++b) {
      k.read(blocks[sequence].begin + b, 0, keys.row(b).data());
    }
    return Vectors{keys, {}};
  };
  indexer.query = [q = Input(request, "q"), heads](int64_t row, int64_t /*position*/) {
    Array query(heads, q.width() / heads);
    q.read(row, 0, query.data());
    return Vectors{query, {}};
  };
  return {{"blocks", select_blocks(request, indexer).blocks}};
}

}  // namespace seamcheck::reference
