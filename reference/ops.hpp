// Each op's reference. Inputs are packed, and so are the results.
#pragma once

#include <optional>

#include "reference/reference.hpp"

namespace seamcheck::reference {

struct Request {
  const Problem& problem;
  const TensorMap& inputs;
  const std::optional<Sample>& sample;
};

Results partition(const Request& request);
Results roll(const Request& request);
Results attention(const Request& request);
Results qsa_compress(const Request& request);
Results qsa_select(const Request& request);
Results qsa_attention(const Request& request);
Results qsa(const Request& request);
Results gdn(const Request& request);
Results conv1d(const Request& request);

}  // namespace seamcheck::reference
