#pragma once

#include <vector>

#include "core/communicator.hpp"

namespace seamcheck::transport {

// Some ranks of a communicator, numbered in the order of `members`, which must hold this rank. It
// shares the parent's one batch in flight, and making it takes no communication.
class Subgroup final : public Communicator {
 public:
  Subgroup(Communicator& parent, std::vector<int> members);

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(members_.size()); }
  void start(std::span<const Transfer> sends, std::span<const Transfer> receives,
             void* stream) override;
  void wait(void* stream) override { parent_.wait(stream); }

 private:
  std::vector<Transfer> in_parent(std::span<const Transfer> transfers) const;

  Communicator& parent_;
  std::vector<int> members_;
  int rank_;
};

}  // namespace seamcheck::transport
