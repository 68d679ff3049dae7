// Gathered and packed, a partition changes nothing: which rank holds which row is in placement.cpp.
#include "reference/ops.hpp"

namespace seamcheck::reference {

Results partition(const Request& request) {
  Results results;
  results["y"].value = request.inputs.at("x");
  if (request.problem.gradients) results["dx"].value = request.inputs.at("dy");
  return results;
}

}  // namespace seamcheck::reference
