#include "core/plugin_bridge.hpp"

#include <fmt/core.h>

#include <cstdio>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "core/plugin_request.hpp"

namespace seamcheck {
namespace {

template <class Work>
SeamcheckStatus status_of(SeamcheckMessage* message, const Work& work) noexcept {
  const auto report = [&](SeamcheckStatus status, const char* text) {
    if (message != nullptr) std::snprintf(message->text, sizeof message->text, "%s", text);
    return status;
  };
  try {
    work();
    return SEAMCHECK_OK;
  } catch (const InvalidInput& error) {
    return report(SEAMCHECK_REFUSED, error.what());
  } catch (const Unsupported& error) {
    return report(SEAMCHECK_UNSUPPORTED, error.what());
  } catch (const std::exception& error) {
    return report(SEAMCHECK_FAILED, error.what());
  } catch (...) {
    return report(SEAMCHECK_FAILED, "it threw something that is not a std::exception");
  }
}

// Calls a C function, with a message as its last argument, and throws what its status stands for.
template <class Failure, class Function, class... Arguments>
void call_checked(Function* function, Arguments... arguments) {
  SeamcheckMessage message{};
  const int status = function(arguments..., &message);
  if (status == SEAMCHECK_OK) return;
  std::string text(message.text, strnlen(message.text, sizeof message.text));
  if (text.empty()) text = "the backend gave no reason";
  if (status == SEAMCHECK_REFUSED) throw InvalidInput(text);
  if (status == SEAMCHECK_UNSUPPORTED) throw Unsupported(text);
  throw Failure(text);
}

template <class To, class From>
std::vector<To> converted(std::span<const From> transfers) {
  std::vector<To> result;
  result.reserve(transfers.size());
  for (const From& from : transfers) result.push_back({from.peer, from.data, from.bytes});
  return result;
}

class ImportedCommunicator final : public Communicator {
 public:
  explicit ImportedCommunicator(const SeamcheckCommunicator& table) : table_(table) {}

  int rank() const override { return table_.rank; }
  int size() const override { return table_.size; }

  void start(std::span<const Transfer> sends, std::span<const Transfer> receives,
             void* stream) override {
    const auto outgoing = converted<SeamcheckTransfer>(sends);
    const auto incoming = converted<SeamcheckTransfer>(receives);
    call_checked<CommunicationError>(table_.start, table_.self, outgoing.data(), outgoing.size(),
                                     incoming.data(), incoming.size(), stream);
  }

  void wait(void* stream) override {
    call_checked<CommunicationError>(table_.wait, table_.self, stream);
  }

 private:
  const SeamcheckCommunicator& table_;
};

SeamcheckStatus start_batch(void* self, const SeamcheckTransfer* sends, size_t send_count,
                            const SeamcheckTransfer* receives, size_t receive_count, void* stream,
                            SeamcheckMessage* message) {
  return status_of(message, [&] {
    static_cast<Communicator*>(self)->start(converted<Transfer>(std::span(sends, send_count)),
                                            converted<Transfer>(std::span(receives, receive_count)),
                                            stream);
  });
}

SeamcheckStatus wait_for_batch(void* self, void* stream, SeamcheckMessage* message) {
  return status_of(message, [&] { static_cast<Communicator*>(self)->wait(stream); });
}

const Backend& backend_of(void* self) { return *static_cast<const Backend*>(self); }

SeamcheckStatus answer_supports(void* self, const SeamcheckRequest* request,
                                SeamcheckMessage* message) {
  return status_of(message, [&] { backend_of(self).check_support(call_of(*request)); });
}

SeamcheckStatus answer_workspace_size(void* self, const SeamcheckRequest* request, size_t* bytes,
                                      SeamcheckMessage* message) {
  return status_of(message, [&] { *bytes = backend_of(self).workspace_bytes(call_of(*request)); });
}

SeamcheckStatus answer_run(void* self, const SeamcheckRequest* request, SeamcheckMessage* message) {
  return status_of(message, [&] {
    Call call = call_of(*request);
    std::optional<ImportedCommunicator> communicator;
    if (request->communicator != nullptr) {
      call.communicator = &communicator.emplace(*request->communicator);
    }
    backend_of(self).run(call);
    for (SeamcheckTensor& tensor : std::span(request->tensors, request->tensor_count)) {
      tensor.skipped = call.skipped.contains(tensor.name);
    }
  });
}

Features features_in(const SeamcheckBackend& table) {
  // A table of version 1 ends before the field.
  if (table.abi_version < 2 || table.features == nullptr) return first_features();
  Features features;
  for (const char* const* name = table.features; *name != nullptr; ++name) features.insert(*name);
  validate(features);
  return features;
}

class ImportedBackend final : public Backend {
 public:
  ImportedBackend(const SeamcheckBackend& table, int card)
      : table_(table),
        features_(features_in(table)),
        device_((table.flags & SEAMCHECK_CUDA_TENSORS) != 0 ? DLDevice{kDLCUDA, card}
                                                            : DLDevice{kDLCPU, 0}) {}

  std::string name() const override { return table_.name; }
  uint32_t flags() const override { return table_.flags; }
  Features features() const override { return features_; }

  void check_support(const Call& call) const override {
    OwnedRequest request(call, device_, features_);
    call_checked<std::runtime_error>(table_.supports, table_.self, &request.get());
  }

  std::size_t workspace_bytes(const Call& call) const override {
    std::size_t bytes = 0;
    if (table_.workspace_size == nullptr) return bytes;
    OwnedRequest request(call, device_, features_);
    call_checked<std::runtime_error>(table_.workspace_size, table_.self, &request.get(), &bytes);
    return bytes;
  }

  void run(Call& call) const override {
    OwnedRequest owned(call, device_, features_);
    SeamcheckRequest& request = owned.get();
    SeamcheckCommunicator communicator{};
    if (Communicator* given = call.communicator) {
      communicator = {given, given->rank(), given->size(), start_batch, wait_for_batch};
      request.communicator = &communicator;
    }
    call_checked<std::runtime_error>(table_.run, table_.self, &request);
    for (const SeamcheckTensor& tensor : std::span(request.tensors, request.tensor_count)) {
      if (tensor.is_output != 0 && tensor.skipped != 0) call.skipped.insert(tensor.name);
    }
  }

 private:
  const SeamcheckBackend& table_;
  Features features_;
  DLDevice device_;
};

}  // namespace

ExportedBackend::ExportedBackend(std::shared_ptr<const Backend> backend)
    : backend_(std::move(backend)),
      name_(backend_->name()),
      features_(backend_->features()),
      table_{.abi_version = SEAMCHECK_ABI_VERSION,
             .flags = backend_->flags(),
             .name = name_.c_str(),
             .self = const_cast<Backend*>(backend_.get()),
             .supports = answer_supports,
             .workspace_size = answer_workspace_size,
             .run = answer_run} {
  for (const std::string& feature : features_) feature_names_.push_back(feature.c_str());
  feature_names_.push_back(nullptr);
  table_.features = feature_names_.data();
}

std::unique_ptr<Backend> import_backend(const SeamcheckBackend* table, int card) {
  if (table == nullptr) throw InvalidInput("the plug-in gave no backend table");
  if (table->abi_version == 0 || table->abi_version > SEAMCHECK_ABI_VERSION) {
    throw InvalidInput(fmt::format(
        "the plug-in's abi_version is {}, but this release of Seamcheck knows only up to {}",
        table->abi_version, SEAMCHECK_ABI_VERSION));
  }
  if (table->name == nullptr || table->supports == nullptr || table->run == nullptr) {
    throw InvalidInput("the plug-in's table must set name, supports and run");
  }
  return std::make_unique<ImportedBackend>(*table, card);
}

}  // namespace seamcheck
