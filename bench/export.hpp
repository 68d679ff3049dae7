// Hands a configuration's inputs to the program that times the peers.
#pragma once

#include <filesystem>

#include "bench/suite.hpp"

namespace seamcheck::bench {

// Writes NAME.bin for each tensor, raw and dense, and case.json, which describes them. `results`
// holds the last rows of our outputs, by which a peer is seen to compute the same thing.
void export_configuration(const std::filesystem::path& folder, const Configuration& configuration,
                          const TensorMap& inputs, const TensorMap& results);

}  // namespace seamcheck::bench
