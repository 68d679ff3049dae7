// From a backend's name to its C table and its device, in this process.
#pragma once

#include <memory>
#include <string>

#include "core/backend.hpp"
#include "core/executor.hpp"
#include "core/plugin.h"
#include "harness/transport/device.hpp"

namespace seamcheck::backends {

struct LoadedBackend {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<transport::Device> card;  // Null for a backend on the host.
  BackendInfo info;

  transport::Device& device() const { return card ? *card : transport::host_device(); }
};

// Opens a card if the table asks for one. The table must outlive the result.
LoadedBackend adopt_backend(const SeamcheckBackend* table, int card_index = 0);

// `name` is as in BackendOptions, Python aside. Throws InvalidInput if it is missing or unusable.
LoadedBackend load_backend(const std::string& name, int card_index = 0);

}  // namespace seamcheck::backends
