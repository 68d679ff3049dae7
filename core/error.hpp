#pragma once

#include <stdexcept>

namespace seamcheck {

// The caller's input breaks a rule. The message names the cause; the command line exits with 2.
class InvalidInput : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A valid case that a backend or a scheme does not serve.
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace seamcheck
