// Runs ops/qsa_select.hpp row by row, and keeps what is needed to judge another selection later.
#include "reference/drivers/qsa_select.hpp"

#include <algorithm>
#include <memory>
#include <numeric>

#include "reference/drivers/rows.hpp"
#include "reference/drivers/tasks.hpp"
#include "reference/limits/qsa_select.hpp"
#include "reference/ops/qsa_select.hpp"

namespace seamcheck::reference {
namespace {

namespace op = ops::qsa_select;
namespace limit = limits::qsa_select;

struct Choice {
  std::vector<int32_t> ids;  // Ascending.
  double slack = 0;          // Between the worst block kept and the best one dropped.
};

class Selector {
 public:
  Selector(const Request& request, const Indexer& indexer, const RowSet& wanted)
      : sequences_(request.problem.layout.lengths),
        precision_(request.problem.dtype, request.promises),
        block_size_(request.problem.integer("block_size")),
        topk_(request.problem.integer("topk")),
        query_(indexer.query),
        weights_(indexer.weights) {
    std::vector<int64_t> scored;
    for (int64_t i = 0; i < sequences_.count(); ++i) {
      if (sequences_[i].size() / block_size_ <= topk_) continue;
      if (wanted.slots(sequences_[i]).size() == 0) continue;
      scored.push_back(i);
      keys_.try_emplace(i);
    }
    run_tasks(std::ssize(scored),
              [&](int64_t i) { keys_.at(scored[i]) = indexer.keys(scored[i]); });
  }

  Choice choose(int64_t row) const {
    Choice choice;
    if (candidates(row) <= topk_) {
      choice.ids.resize(candidates(row));
      std::iota(choice.ids.begin(), choice.ids.end(), 0);
      return choice;
    }
    const Scored scored = score(row);
    choice.ids = op::best(scored.scores.value, topk_ + 1);
    for (const int32_t id : {choice.ids[topk_ - 1], choice.ids[topk_]}) {
      choice.slack += slack(scored, {id, id + 1})[0];
    }
    choice.ids.pop_back();
    std::ranges::sort(choice.ids);
    return choice;
  }

  // `best`, if not empty, is this row's own choice: a row that agrees needs no scores.
  SelectionVerdict judge(int64_t row, std::span<const int32_t> ids,
                         std::span<const int32_t> best) const {
    const int64_t n = candidates(row);
    std::vector<bool> kept(n);
    SelectionVerdict structure = limit::judge_structure(ids, std::min(n, topk_), kept);
    if (structure.ratio > 1 || n <= topk_) return structure;
    if (!best.empty() && std::ranges::all_of(best, [&](int32_t id) { return kept[id]; })) return {};
    const Scored scored = score(row);
    return limit::judge_scores(scored.scores.value, slack(scored, {0, n}), kept);
  }

 private:
  struct Scored {
    Vectors q;
    const Vectors& k;
    Row gains;
    op::Scores scores;
  };

  int64_t position(int64_t row) const { return row - sequences_[sequences_.owner(row)].begin; }
  int64_t candidates(int64_t row) const { return op::candidates(position(row), block_size_); }

  Scored score(int64_t row) const {
    Scored scored{query_(row, position(row)), keys_.at(sequences_.owner(row))};
    scored.gains = weights_ ? op::gains(weights_(row)) : Row::Ones(scored.q.value.rows());
    scored.scores =
        op::scores(scored.q.value, scored.k.value.topRows(candidates(row)), scored.gains);
    return scored;
  }

  Column slack(const Scored& scored, Range ids) const {
    return limit::slack(precision_, scored.q, scored.k, scored.gains, scored.scores.dots, ids);
  }

  Sequences sequences_;
  Precision precision_;
  int64_t block_size_;
  int64_t topk_;
  std::function<Vectors(int64_t, int64_t)> query_;
  std::function<Row(int64_t)> weights_;
  std::map<int64_t, Vectors> keys_;  // Of the wanted sequences that exceed the budget.
};

}  // namespace

Selected select_blocks(const Request& request, const Indexer& indexer) {
  const auto wanted = std::make_shared<const RowSet>(wanted_rows(request));
  // A sampled key's gradient needs the selections of its sequence too.
  std::vector<int64_t> rows = wanted->listed().value_or(std::vector<int64_t>{});
  if (request.sample) std::ranges::copy(request.sample->key_rows, std::back_inserter(rows));
  const auto selector =
      std::make_shared<const Selector>(request, indexer, request.sample ? RowSet(rows) : *wanted);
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

}  // namespace seamcheck::reference
