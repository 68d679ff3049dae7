// The C++ face of plugin.h.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <string>

#include "core/communicator.hpp"
#include "core/features.hpp"
#include "core/problem.hpp"

namespace seamcheck {

// Borrowed memory, on the host or a device. Strides count elements.
struct TensorRef {
  void* data = nullptr;
  DType dtype = DType::fp32;
  Shape shape;
  Shape strides;
};

// One rank's part in a problem.
struct Call {
  Problem problem;
  int rank = 0;
  std::map<std::string, TensorRef> tensors;  // Inputs and outputs, by name.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  void* stream = nullptr;
  Communicator* communicator = nullptr;  // May be null with one rank.
  std::set<std::string> skipped;         // A backend lists the outputs that it does not produce.
};

// Functions throw InvalidInput to refuse a case, Unsupported to decline it, and anything else to
// fail. Ranks call them from several threads at once.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string name() const = 0;
  virtual uint32_t flags() const = 0;  // Of SeamcheckFlag.
  // It meets no case that needs another feature.
  virtual Features features() const { return first_features(); }

  // These two see shapes and strides, but no data.
  virtual void check_support(const Call& call) const = 0;
  virtual std::size_t workspace_bytes(const Call& call) const = 0;

  virtual void run(Call& call) const = 0;
};

}  // namespace seamcheck
