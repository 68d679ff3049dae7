// Ranks as the processes of an MPI job: the counterpart of ThreadRanks.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "harness/transport/gpu_transport.hpp"
#include "harness/transport/mpi/world.hpp"

namespace seamcheck::transport {

class RankThread;
class RunState;

// Every process makes one, and calls it in the same order.
class ProcessRanks {
 public:
  using Body = std::function<void(Communicator& communicator, void* stream)>;

  // Without a GPU transport, data on a card travels through host memory. Throws InvalidInput, on
  // every process, if that transport cannot connect.
  ProcessRanks(MpiWorld& world, Device& device, GpuTransport* gpu_transport = nullptr);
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
  void start(const std::shared_ptr<RunState>& state, int ranks, Body body);
  void supervise(RunState& state, double timeout_seconds);
  void recover(bool reconnect, const std::string& failure);
  void connect();
  void disconnect();

  MpiWorld& world_;
  Device& device_;
  GpuTransport* gpu_transport_;
  std::mutex gpu_mutex_;
  std::unique_ptr<RankThread> thread_;
};

}  // namespace seamcheck::transport
