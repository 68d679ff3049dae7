#pragma once

#include <string>

#include "core/error.hpp"

namespace seamcheck {

// The message with which `call` refuses its input.
template <class Call>
std::string refusal_of(Call call) {
  try {
    call();
  } catch (const InvalidInput& error) {
    return error.what();
  }
  return "(accepted)";
}

}  // namespace seamcheck
