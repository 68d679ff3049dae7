// The steps of a job that are the same whether ranks are threads or processes.
#pragma once

#include <span>
#include <string_view>

#include "harness/backends/protocol/protocol.hpp"
#include "harness/backends/runner/rank_buffers.hpp"
#include "harness/transport/outcome.hpp"

namespace seamcheck::backends {

// Shapes and strides, but no data.
Call describe_call(const Job& job, int rank);

void check_support(const Backend& backend, const Job& job, int rank);

// Asks each rank. Throws InvalidInput or Unsupported if all do, and std::runtime_error if they fail
// or differ.
void check_support_on_every_rank(const Backend& backend, const Job& job);

struct RankWork {
  const Backend& backend;
  const Request& request;
  RankBuffers& buffers;
  std::byte* bytes;  // The rank's range, in host memory.
};

// Runs the communicator's rank on this thread. The result is `ok`; anything else is thrown.
Outcome run_rank(const RankWork& work, Communicator& communicator, void* stream);

// Adds up ranks that all ran to their end.
Outcome merge_outcomes(std::span<const Outcome> ranks);

// Where a fatal signal hits a thread that serves a rank, writes `before`, the rank and `after` to
// the descriptor, and then lets the signal take its course. The texts must be short literals.
void report_crashes(int descriptor, std::string_view before, std::string_view after);

}  // namespace seamcheck::backends
