// Both ends of each transfer tell each other its size before they rely on it, so a mistake is named
// instead of hanging. The bytes travel in the sender's message, or by the GPU transport if there is
// one.
#pragma once

#include <mutex>

#include "harness/transport/batch.hpp"
#include "harness/transport/gpu_transport.hpp"
#include "harness/transport/mpi/run_state.hpp"

namespace seamcheck::transport {

// What one process's rank moves data with.
struct RankResources {
  Device& device;
  const RankStreams& streams;
  GpuTransport* gpu_transport;  // May be null.
  std::mutex& gpu_mutex;
};

class ProcessCommunicator final : public Communicator {
 public:
  ProcessCommunicator(RunState& state, const RankResources& resources, int rank, int size)
      : state_(state), resources_(resources), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void start(std::span<const Transfer> sends, std::span<const Transfer> receives,
             void* stream) override;
  void wait(void* stream) override;

  const Batch& batch() const { return batch_; }

 private:
  void post_messages(void* stream);
  std::vector<Message> match_peers();
  void copy_to_self(void* stream);
  void launch(void* stream);
  void require_size(int sender, std::size_t sent, int receiver, std::size_t expected);

  RunState& state_;
  RankResources resources_;
  int rank_;
  int size_;
  Batch batch_;  // With peers only.
  std::vector<Transfer> own_sends_;
  std::vector<Transfer> own_receives_;
};

}  // namespace seamcheck::transport
