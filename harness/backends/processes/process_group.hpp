// The processes of one MPI job, each with the backend loaded. Process 0 holds the judge: it sends
// every process the request and its rank's bytes, takes part as rank 0, and collects the results.
#pragma once

#include <memory>
#include <span>

#include "harness/backends/backends.hpp"
#include "harness/backends/runner/loader.hpp"
#include "harness/backends/runner/rank_work.hpp"
#include "harness/transport/mpi/process_ranks.hpp"

namespace seamcheck::backends {

class ProcessGroup {
 public:
  // Throws InvalidInput, on every process, if any cannot load the backend or connect.
  ProcessGroup(transport::MpiWorld& world, const BackendOptions& options);

  const BackendInfo& info() const { return loaded_->info; }

  // On process 0.
  Outcome run(const Order& order, const Job& job, std::span<std::byte> arena);
  void shut_down();

  // On the others, until process 0 shuts the group down.
  void serve();

 private:
  void agree_on_backend(const BackendOptions& options);
  void prepare_nccl();
  Outcome execute(const std::string& request);
  Outcome collect(const Order& order, const Job& job, std::span<std::byte> arena);

  transport::MpiWorld& world_;
  std::shared_ptr<LoadedBackend> loaded_;
  std::unique_ptr<transport::GpuTransport> gpu_transport_;
  std::shared_ptr<RankBuffers> buffers_;
  std::unique_ptr<transport::ProcessRanks> ranks_;
  bool exact_ = false;
};

}  // namespace seamcheck::backends
