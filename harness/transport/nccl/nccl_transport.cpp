#include <fmt/core.h>
#include <nccl.h>

#include <stdexcept>
#include <utility>
#include <vector>

#include "harness/transport/gpu_transport.hpp"

namespace seamcheck::transport {
namespace {

void check(ncclResult_t result, const char* action) {
  if (result == ncclSuccess) return;
  throw std::runtime_error(fmt::format("NCCL error while {}: {} ({})", action,
                                       ncclGetErrorString(result), ncclGetLastError(nullptr)));
}

class NcclTransport final : public GpuTransport {
 public:
  explicit NcclTransport(Device& card) : card_(card) {}

  std::string unique_id() override {
    card_.bind_thread();
    ncclUniqueId id{};
    check(ncclGetUniqueId(&id), "starting");
    return {id.internal, sizeof id.internal};
  }

  void connect(const std::string& id_bytes, int rank, int ranks) override {
    card_.bind_thread();
    ncclUniqueId id{};
    id_bytes.copy(id.internal, sizeof id.internal);
    ncclComm_t communicator = nullptr;
    check(ncclCommInitRank(&communicator, ranks, id, rank), "connecting");
    communicator_.reset(communicator);
    warm_up(rank, ranks);
  }

  void launch(std::span<const Transfer> sends, std::span<const Transfer> receives,
              void* stream) override {
    ncclComm_t communicator = communicator_.get();
    if (communicator == nullptr) throw CommunicationError("NCCL is not connected");
    auto* const queue = static_cast<cudaStream_t>(stream);
    check(ncclGroupStart(), "opening a batch");
    ncclResult_t result = ncclSuccess;
    for (const Transfer& send : sends) {
      if (result != ncclSuccess) break;
      result = ncclSend(send.data, send.bytes, ncclUint8, send.peer, communicator, queue);
    }
    for (const Transfer& receive : receives) {
      if (result != ncclSuccess) break;
      result = ncclRecv(receive.data, receive.bytes, ncclUint8, receive.peer, communicator, queue);
    }
    const ncclResult_t launched = ncclGroupEnd();  // Even after an error, or the group stays open.
    check(result, "queueing a transfer");
    check(launched, "launching a batch");
  }

  void disconnect() noexcept override { communicator_.reset(); }

 private:
  // NCCL links two ranks at their first transfer, and blocks until both take part. Doing that now
  // keeps launch() from ever waiting for a peer that has failed.
  void warm_up(int rank, int ranks) {
    constexpr std::size_t kBytes = 256;
    const Handle stream = card_.make_stream();
    const Handle memory = card_.allocate(kBytes * ranks);
    auto* const slots = static_cast<std::byte*>(memory.get());
    card_.fill(slots, 0, kBytes * ranks, stream.get());
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer == rank) continue;
      sends.push_back({peer, slots + kBytes * rank, kBytes});
      receives.push_back({peer, slots + kBytes * peer, kBytes});
    }
    launch(sends, receives, stream.get());
    card_.synchronize(stream.get());
  }

  Device& card_;
  // Aborting, unlike destroying, never waits for a peer.
  std::unique_ptr<ncclComm, ncclResult_t (*)(ncclComm_t)> communicator_{nullptr, ncclCommAbort};
};

}  // namespace

std::unique_ptr<GpuTransport> make_nccl_transport(Device& card) {
  return std::make_unique<NcclTransport>(card);
}

}  // namespace seamcheck::transport
