// Runs the CPU backend on whole tensors, with the reference's placement cutting and gathering.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "core/backend.hpp"

namespace seamcheck::test {

// `settings` reads like "hq=4 causal=1 bias": options, and the names of optional tensors.
Problem problem_of(const std::string& op, const std::string& settings, const Layout& layout,
                   const Sharding& sharding = {});

// Whole tensors. Padding is NaN, except for ops that move rows.
TensorMap random_inputs(const Problem& problem);

const Backend& cpu_backend();

// With the shapes of a rank's tensors, and no data.
Call call_without_data(const Problem& problem, int rank = 0);

struct Traffic {
  int batches = 0;
  std::size_t bytes_sent = 0;
  std::map<void*, std::size_t> inboxes;  // The most that was received at each address.
};

struct Results {
  // One gathered tensor, or each rank's copy of one that is not sharded.
  std::map<std::string, std::vector<Tensor>> outputs;
  std::vector<Traffic> traffic;  // By rank.
};

Results run_world(const Problem& problem, const TensorMap& inputs);

}  // namespace seamcheck::test
