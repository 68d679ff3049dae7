// Makes one call out of two, as decoding and a chunked prefill do: the first takes the start of
// each sequence, and its final state is the initial state of the second.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "cases/case.hpp"
#include "core/observation.hpp"

namespace seamcheck::judge {

// For each sequence, the tokens that go to the first call.
using Cut = std::vector<int64_t>;

// One or two tokens from either end, and around a chunk's edge. None if the op has no state.
std::vector<Cut> cuts_of(const Problem& problem);

// Runs a case on packed inputs. It gives nothing if the backend did not.
using CallBackend = std::function<std::optional<Observation>(const Case&, const TensorMap&)>;

// `whole`, which is the case as one call, with the outputs that the two calls give together. The
// backward pass runs the other way, from the second call to the first. Gives nothing if `call`
// does. Throws InvalidInput if no state can be handed on.
std::optional<Observation> call_in_two(const Case& c, Observation whole, const Cut& cut,
                                       const CallBackend& call);

}  // namespace seamcheck::judge
