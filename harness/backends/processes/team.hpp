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

class Team {
 public:
  // Throws InvalidInput, on every process, if any cannot load the backend or connect.
  Team(transport::Mailbox& mailbox, const BackendOptions& options);

  const BackendInfo& info() const { return loaded_->info; }

  // On process 0.
  Outcome lead(const Order& order, const Job& job, std::span<std::byte> arena);
  void dismiss();

  // On the others, until they are dismissed.
  void follow();

 private:
  void agree_on_backend(const BackendOptions& options);
  void prepare_nccl();
  Outcome play(const std::string& request);
  Outcome collect(const Order& order, const Job& job, std::span<std::byte> arena);

  transport::Mailbox& mailbox_;
  std::shared_ptr<LoadedBackend> loaded_;
  std::unique_ptr<transport::Carrier> carrier_;
  std::shared_ptr<Stage> stage_;
  std::unique_ptr<transport::ProcessRanks> ranks_;
  bool exact_ = false;
};

}  // namespace seamcheck::backends
