#include "harness/backends/runner/loader.hpp"

#include <fmt/core.h>

#include "core/error.hpp"
#include "core/module.hpp"
#include "core/plugin_bridge.hpp"
#include "harness/backends/cuda/module.hpp"
#include "optimized/api/backend.hpp"

namespace seamcheck::backends {
namespace {

constexpr int kOldestGeneration = 80;
constexpr std::string_view kFaultPrefix = "fault:";
constexpr const char* kUsualEntry = "seamcheck_backend";

Module cuda_module() {
  const auto path = find_own_file("libseamcheck_cuda_backend.so");
  if (!path) throw InvalidInput("Seamcheck was built without CUDA");
  return Module(*path);
}

std::unique_ptr<transport::Device> open_card(int index) {
  SeamcheckMessage message{};
  const auto open =
      cuda_module().function<decltype(seamcheck_cuda_device)>("seamcheck_cuda_device");
  std::unique_ptr<transport::Device> card(open(index, &message));
  if (!card) throw InvalidInput(message.text);
  return card;
}

const SeamcheckBackend* table_of(const Module& module, const char* entry = kUsualEntry) {
  return module.function<decltype(seamcheck_backend)>(entry)();
}

LoadedBackend assemble(const SeamcheckBackend* table, std::unique_ptr<transport::Device> card) {
  LoadedBackend loaded{import_backend(table, card ? card->index() : 0), std::move(card)};
  loaded.info = {.name = loaded.backend->name(),
                 .device = loaded.device().name(),
                 .flags = loaded.backend->flags(),
                 .features = loaded.backend->features()};
  return loaded;
}

LoadedBackend load_cpu() {
  static const ExportedBackend exported(optimized::make_backend("cpu", optimized::cpu_kernels()));
  return assemble(exported.table(), nullptr);
}

LoadedBackend load_cuda(int card_index, const char* entry = kUsualEntry) {
  try {
    auto card = open_card(card_index);
    if (card->generation() < kOldestGeneration) {
      throw InvalidInput(fmt::format("{} is sm_{}, and the kernels need sm_{} or later",
                                     card->name(), card->generation(), kOldestGeneration));
    }
    return assemble(table_of(cuda_module(), entry), std::move(card));
  } catch (const InvalidInput& error) {
    throw InvalidInput(fmt::format("cuda is unusable: {}", error.what()));
  }
}

LoadedBackend load_default(int card_index) {
  try {
    return load_cuda(card_index);
  } catch (const InvalidInput& error) {
    // Of an MPI job's processes, one on each machine says so.
    if (card_index == 0) fmt::print(stderr, "Using the cpu backend, since {}\n", error.what());
    return load_cpu();
  }
}

LoadedBackend load_fault(const std::string& fault) {
  const Module module(own_file("libseamcheck_faults.so"));
  const auto find = module.function<const SeamcheckBackend*(const char*)>("seamcheck_fault");
  const SeamcheckBackend* table = find(fault.c_str());
  if (table == nullptr) throw InvalidInput(fmt::format("there is no known fault '{}'", fault));
  return assemble(table, nullptr);
}

}  // namespace

LoadedBackend adopt_backend(const SeamcheckBackend* table, int card_index) {
  const uint32_t flags = import_backend(table)->flags();
  if ((flags & SEAMCHECK_CUDA_TENSORS) == 0) return assemble(table, nullptr);
  try {
    return assemble(table, open_card(card_index));
  } catch (const InvalidInput& error) {
    throw InvalidInput(fmt::format("{} asks for CUDA tensors, but {}", table->name, error.what()));
  }
}

LoadedBackend load_backend(const std::string& name, int card_index) {
  if (name.empty()) return load_default(card_index);
  if (name == "cpu") return load_cpu();
  if (name == "cuda") return load_cuda(card_index);
  if (name == "cuda:portable") return load_cuda(card_index, "seamcheck_portable_backend");
  if (name.starts_with(kFaultPrefix)) return load_fault(name.substr(kFaultPrefix.size()));
  if (name.find(".so") != std::string::npos || name.find('/') != std::string::npos) {
    return adopt_backend(table_of(Module(name)), card_index);
  }
  throw InvalidInput(
      fmt::format("there is no backend '{}'; give cpu, cuda, cuda:portable, PLUGIN.so, "
                  "FILE.py:FUNCTION or fault:NAME",
                  name));
}

}  // namespace seamcheck::backends
