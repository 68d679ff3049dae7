#include <list>

#include "core/error.hpp"
#include "core/plugin_bridge.hpp"
#include "harness/faults/faults.hpp"

// Null if there is no such fault.
extern "C" const SeamcheckBackend* seamcheck_fault(const char* name) {
  static std::list<seamcheck::ExportedBackend> exported;
  try {
    return exported.emplace_back(seamcheck::make_faulty_backend(name)).table();
  } catch (const seamcheck::InvalidInput&) {
    return nullptr;
  }
}
