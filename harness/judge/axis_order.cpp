#include "harness/judge/axis_order.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "harness/files/axis_orders.hpp"
#include "harness/files/export.hpp"
#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

// How a file may have been saved. The observation no longer tells whether it held shards.
struct Saving {
  const files::AxisOrder& order;
  bool by_rank;
  bool failed_outputs_only;  // Such as an lse that is [B, H, S] beside a tokens-first q.
};

bool has_failed(const Evidence& evidence, const std::string& name) {
  return std::ranges::any_of(evidence.errors, [&](const OutputErrors& errors) {
    return errors.spec->name == name && errors.failed();
  });
}

files::Archive restored_file(const Evidence& evidence, const Saving& saving) {
  const Observation& observation = evidence.observation;
  const Problem& problem = observation.problem;
  files::Archive file = files::export_settings(observation);
  const auto add = [&](const std::string& path, const TensorSpec& spec, const Tensor& whole) {
    const bool is_kept = saving.failed_outputs_only && !has_failed(evidence, spec.name);
    const auto restored = [&](const Tensor& tensor) {
      return is_kept ? tensor : saving.order.restored(tensor, problem, spec);
    };
    if (!saving.by_rank || !spec.is_sharded()) {
      file.arrays[path] = restored(whole);
      return;
    }
    for (int rank = 0; rank < problem.sharding.ranks(); ++rank) {
      file.arrays[fmt::format("rank{}/{}", rank, path)] =
          restored(evidence.geometry.placement(spec).shard(whole, rank));
    }
  };
  for (const auto& [name, tensor] : observation.inputs) {
    add("inputs/" + name, *problem.signature().input(name), tensor);
  }
  for (const auto& [name, copies] : observation.outputs) {
    for (std::size_t rank = 0; rank < copies.size(); ++rank) {
      add((copies.size() == 1 ? "" : fmt::format("rank{}/", rank)) + "outputs/" + name,
          *problem.signature().output(name), copies[rank]);
    }
  }
  return file;
}

// Attention is quadratic, so another reading of the same values can cost far more.
bool is_affordable(const Problem& restated, const Problem& given) {
  constexpr int64_t kShortSequence = 2048;
  return std::ranges::max(restated.layout.lengths) <=
         std::max(kShortSequence, 2 * std::ranges::max(given.layout.lengths));
}

bool explains(const Evidence& evidence, const Saving& saving) try {
  const Observation restated = files::read_call(restored_file(evidence, saving)).observation;
  return is_affordable(restated.problem, evidence.observation.problem) &&
         passes(evidence, restated);
} catch (const InvalidInput&) {
  return false;
}

}  // namespace

void diagnose_axis_order(const Evidence& evidence, Diagnosis& diagnosis) {
  const Problem& problem = evidence.observation.problem;
  for (const files::AxisOrder& order : files::other_axis_orders(problem)) {
    for (const bool outputs_only : {false, true}) {
      if (!explains(evidence, {order, false, outputs_only}) &&
          (problem.sharding.ranks() == 1 || !explains(evidence, {order, true, outputs_only}))) {
        continue;
      }
      diagnosis.cause_id = order.id;
      diagnosis.cause =
          fmt::format("the outputs are right if {} are {}",
                      outputs_only ? "those that fail" : "the tensors", order.description);
      return;
    }
  }
}

}  // namespace seamcheck::judge
