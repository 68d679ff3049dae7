#pragma once

#include <memory>

#include "core/communicator.hpp"

struct ncclComm;
struct CUevent_st;

namespace seamcheck::transport {

// The caller's ncclComm_t, which must outlive it. NCCL compares no sizes and has no deadline, so
// ranks that run different passes may hang. Failures throw CommunicationError.
class NcclCommunicator final : public Communicator {
 public:
  // With a `transfer_stream`, transfers overlap the work that is queued between start() and wait().
  // The communicator's card must be the current one.
  explicit NcclCommunicator(ncclComm* communicator, void* transfer_stream = nullptr);

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void start(std::span<const Transfer> sends, std::span<const Transfer> receives,
             void* stream) override;
  void wait(void* stream) override;

 private:
  void order(void* earlier_stream, void* later_stream) const;

  ncclComm* communicator_;
  void* transfer_stream_;
  std::shared_ptr<CUevent_st> event_;
  int rank_ = 0;
  int size_ = 0;
};

// `result` is an ncclResult_t.
void check_nccl(int result, const char* action);

}  // namespace seamcheck::transport
