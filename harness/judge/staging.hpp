// Lays a case's shards out in an executor's arena, between guard bands, and reads them back.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "cases/case.hpp"
#include "core/executor.hpp"
#include "core/observation.hpp"
#include "harness/judge/geometry.hpp"
#include "harness/judge/verdict.hpp"

namespace seamcheck::judge {

// What outputs and the workspace hold before a call.
enum class Prefill { nan, finite };

class Staging {
 public:
  // Keeps references to its arguments.
  Staging(const Case& c, const Geometry& geometry, Prefill prefill);

  const Job& job() const { return job_; }
  std::size_t bytes() const { return end_; }

  void write(const TensorMap& whole_inputs, std::span<std::byte> arena) const;

  // Gathers the outputs, and reports changed inputs and guard bands. It spoils the arena.
  std::vector<Finding> read(std::span<std::byte> arena, Observation& observation) const;

 private:
  // Some slots of one rank. All of its bytes that are not their elements are guards.
  struct Block {
    int rank;
    int64_t begin;
    int64_t end;
    std::size_t first_slot;
    std::size_t slot_count;
    std::byte guard;
  };

  Slot slot_for(const TensorSpec& spec, int rank, bool is_output) const;
  void add_block(int rank, std::vector<Slot> slots);
  void add_inputs(int rank);
  Tensor input_of(const TensorMap& whole_inputs, const Slot& slot, int rank) const;
  std::span<const Slot> slots_of(const Block& block) const;

  const Case& case_;
  const Geometry& geometry_;
  Prefill prefill_;
  Job job_;
  std::vector<Block> blocks_;
  int64_t end_ = 0;
};

}  // namespace seamcheck::judge
