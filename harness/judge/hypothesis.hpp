// A hypothesis restates a call as the one that the implementation may really have computed. It
// holds only if the outputs then pass.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/judge/diagnose.hpp"

namespace seamcheck::judge {

struct Hypothesis {
  std::string id;
  std::string cause;
  std::function<bool()> holds;
  bool is_always_tried = false;  // Even on a sample, or when the search has taken long.
};

using Hypotheses = std::vector<Hypothesis>;

// In each list the narrower explanation comes first.
void add_layout_hypotheses(Hypotheses& list, const Evidence& evidence);
void add_option_hypotheses(Hypotheses& list, const Evidence& evidence);
void add_value_hypotheses(Hypotheses& list, const Evidence& evidence);

void add_partition_hypotheses(Hypotheses& list, const Evidence& evidence);
void add_roll_hypotheses(Hypotheses& list, const Evidence& evidence);
void add_attention_hypotheses(Hypotheses& list, const Evidence& evidence);
// Wider than all others, since a wrong option or boundary may also cost or add one key.
void add_single_key_hypotheses(Hypotheses& list, const Evidence& evidence);
void add_selection_hypotheses(Hypotheses& list, const Evidence& evidence);
void add_sparse_attention_hypotheses(Hypotheses& list, const Evidence& evidence);
void add_gdn_hypotheses(Hypotheses& list, const Evidence& evidence);
void add_conv1d_hypotheses(Hypotheses& list, const Evidence& evidence);
void add_rope_hypotheses(Hypotheses& list, const Evidence& evidence);
void add_loss_hypotheses(Hypotheses& list, const Evidence& evidence);
// The widest of all, since they widen the limits.
void add_precision_hypotheses(Hypotheses& list, const Evidence& evidence);

// Whether `restated` passes and still has every output that failed.
bool passes(const Evidence& evidence, const Observation& restated);

// The same, where only outputs were changed.
bool passes_as_measured(const Evidence& evidence, const Observation& restated);

// Whole rows, in order, for each sequence that the implementation may have seen.
using Grouping = std::vector<std::vector<int64_t>>;

// Whether the outputs are right for these sequences. Unless `may_skip_rows`, they must take in
// every wrong row.
bool passes_regrouped(const Evidence& evidence, const Grouping& sequences,
                      bool may_skip_rows = false);

// The same for a call that has no wrong rows, and on a sample of the new sequences' rows.
bool is_right_regrouped(const Evidence& evidence, const Grouping& sequences,
                        const std::optional<reference::Sample>& sample);

// Applies `change` to every input and every copy of every output.
Observation transformed(Observation observation,
                        const std::function<Tensor(const TensorSpec&, const Tensor&)>& change);

// Index i of the result's `axis` is index from[i] of the tensor's, or zeros if that is negative.
Tensor take_along(const Tensor& tensor, std::size_t axis, const std::vector<int64_t>& from);

// The last two axes of the states lie the other way round in memory.
Hypothesis states_transposed(const Evidence& evidence, const std::string& cause);

// Head h read key head h mod `key_heads`, in place of h / (heads / key_heads).
Hypothesis heads_tiled(const Evidence& evidence, const std::string& heads,
                       const std::string& key_heads);

}  // namespace seamcheck::judge
