// Both ends of each transfer tell each other its size before they rely on it, so a mistake is named
// instead of hanging. The bytes travel in the sender's letter, or by the carrier if there is one.
#pragma once

#include <mutex>

#include "harness/transport/batch.hpp"
#include "harness/transport/carrier.hpp"
#include "harness/transport/mpi/desk.hpp"

namespace seamcheck::transport {

// What one process's rank moves data with.
struct Wiring {
  Device& device;
  const RankStreams& streams;
  Carrier* carrier;  // May be null.
  std::mutex& carrier_mutex;
};

class ProcessCommunicator final : public Communicator {
 public:
  ProcessCommunicator(Desk& desk, const Wiring& wiring, int rank, int size)
      : desk_(desk), wiring_(wiring), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void start(std::span<const Transfer> sends, std::span<const Transfer> receives,
             void* stream) override;
  void wait(void* stream) override;

  const Batch& batch() const { return batch_; }

 private:
  void post_letters(void* stream);
  std::vector<Letter> match_peers();
  void copy_to_self(void* stream);
  void launch(void* stream);
  void require_size(int sender, std::size_t sent, int receiver, std::size_t expected);

  Desk& desk_;
  Wiring wiring_;
  int rank_;
  int size_;
  Batch batch_;  // With peers only.
  std::vector<Transfer> own_sends_;
  std::vector<Transfer> own_receives_;
};

}  // namespace seamcheck::transport
