// A Backend as the C table of plugin.h, and the reverse. Exceptions cross as statuses.
//
// A plug-in written in C++ needs only this:
//
//   const SeamcheckBackend* seamcheck_backend() {
//     static const seamcheck::ExportedBackend exported(std::make_unique<MyBackend>());
//     return exported.table();
//   }
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/backend.hpp"
#include "core/plugin.h"

namespace seamcheck {

class ExportedBackend {
 public:
  explicit ExportedBackend(std::shared_ptr<const Backend> backend);
  ExportedBackend(const ExportedBackend&) = delete;
  ExportedBackend& operator=(const ExportedBackend&) = delete;

  // Lives as long as this object.
  const SeamcheckBackend* table() const { return &table_; }

 private:
  std::shared_ptr<const Backend> backend_;
  std::string name_;
  Features features_;
  std::vector<const char*> feature_names_;
  SeamcheckBackend table_;
};

// The table must outlive the result. `card` is the device id of CUDA tensors. Throws InvalidInput
// if the table is null, incomplete or of a later version.
std::unique_ptr<Backend> import_backend(const SeamcheckBackend* table, int card = 0);

}  // namespace seamcheck
