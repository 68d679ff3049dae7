// Ranks as the processes of an MPI job: the counterpart of ThreadRanks.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "harness/transport/carrier.hpp"
#include "harness/transport/mpi/mailbox.hpp"

namespace seamcheck::transport {

class Desk;

// Every process makes one, and calls it in the same order.
class ProcessRanks {
 public:
  using Body = std::function<void(Communicator& communicator, void* stream)>;

  // Without a carrier, data on a card travels through host memory. Throws InvalidInput, on every
  // process, if the carrier cannot connect.
  ProcessRanks(Mailbox& mailbox, Device& device, Carrier* carrier = nullptr);
  ~ProcessRanks();
  ProcessRanks(const ProcessRanks&) = delete;
  ProcessRanks& operator=(const ProcessRanks&) = delete;

  // Calls `body` on the first `ranks` processes, and throws on all as ThreadRanks::run() does.
  //
  // A body that misses the deadline is left running and the next gets a new thread, so it must own
  // what it uses. If a whole process stays silent, every later run fails too. A card that does not
  // recover ends the job.
  void run(int ranks, Body body, double timeout_seconds);

 private:
  struct Player;

  void start(const std::shared_ptr<Desk>& desk, int ranks, Body body);
  void supervise(Desk& desk, double timeout_seconds);
  void recover(bool reconnect, const std::string& failure);
  void connect();
  void disconnect();

  Mailbox& mailbox_;
  Device& device_;
  Carrier* carrier_;
  std::mutex carrier_mutex_;
  std::unique_ptr<Player> player_;
};

}  // namespace seamcheck::transport
