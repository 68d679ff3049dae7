// Where ranks that are threads meet. A transfer happens once both ends are inside wait(), so no
// buffer is touched after its owner has failed. On a card the copies follow only the events that
// start() recorded, and so overlap the kernels queued since.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

#include "harness/transport/batch.hpp"
#include "harness/transport/device.hpp"

namespace seamcheck::transport {

// Serves one run.
class Exchange {
 public:
  Exchange(Device& device, int ranks);

  // Blocks until the batch is done. Throws CommunicationError once the run has failed.
  void complete(int rank, const Batch& batch, const RankStreams& streams, void* stream);

  void leave(int rank);
  void fail(const std::string& message);  // The first failure stands, as the others follow from it.
  std::string failure() const;            // Empty if there is none.

  // Those that have neither left nor wait for another rank.
  std::vector<int> busy_ranks() const;

 private:
  struct Copy {
    int peer;
    void* to;
    const void* from;
    std::size_t bytes;
  };
  struct RankState {
    std::condition_variable changed;
    int unmatched = 0;
    std::vector<Copy> copies;  // Those that this rank has yet to make.
    int copying = 0;           // Its transfers that peers have yet to copy.
    bool left = false;
    const RankStreams* streams = nullptr;
    void* stream = nullptr;
  };
  // The owner of a transfer, its peer, and whether it is a send.
  using Key = std::tuple<int, int, bool>;

  // These need the lock.
  void post(int rank, const Transfer& transfer, bool is_send);
  void make_copies(int rank, std::unique_lock<std::mutex>& lock);
  void check_progress();
  void fail_locked(const std::string& message);

  void queue_copies(int rank, const std::vector<Copy>& copies);

  Device& device_;
  mutable std::mutex mutex_;
  std::vector<RankState> ranks_;
  std::multimap<Key, Transfer> unmatched_;  // Equal keys keep their order.
  std::string failure_;
};

}  // namespace seamcheck::transport
