#include <nccl.h>

#include <vector>

#include "harness/transport/gpu_transport.hpp"
#include "optimized/transport/nccl.hpp"

namespace seamcheck::transport {
namespace {

class NcclTransport final : public GpuTransport {
 public:
  explicit NcclTransport(Device& card) : card_(card) {}

  std::string unique_id() override {
    card_.bind_thread();
    ncclUniqueId id{};
    check_nccl(ncclGetUniqueId(&id), "starting");
    return {id.internal, sizeof id.internal};
  }

  void connect(const std::string& id_bytes, int rank, int ranks) override {
    card_.bind_thread();
    ncclUniqueId id{};
    id_bytes.copy(id.internal, sizeof id.internal);
    ncclComm_t communicator = nullptr;
    check_nccl(ncclCommInitRank(&communicator, ranks, id, rank), "connecting");
    communicator_.reset(communicator);
    warm_up(rank, ranks);
  }

  void launch(std::span<const Transfer> sends, std::span<const Transfer> receives,
              void* stream) override {
    NcclCommunicator(communicator_.get()).start(sends, receives, stream);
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
