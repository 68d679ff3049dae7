#include "optimized/transport/nccl.hpp"

#include <fmt/core.h>
#include <nccl.h>

namespace seamcheck::transport {
namespace {

void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw CommunicationError(
      fmt::format("CUDA failed while ordering transfers: {}", cudaGetErrorString(status)));
}

}  // namespace

void check_nccl(int result, const char* action) {
  if (result == ncclSuccess) return;
  throw CommunicationError(fmt::format("NCCL error while {}: {} ({})", action,
                                       ncclGetErrorString(static_cast<ncclResult_t>(result)),
                                       ncclGetLastError(nullptr)));
}

NcclCommunicator::NcclCommunicator(ncclComm* communicator, void* transfer_stream)
    : communicator_(communicator), transfer_stream_(transfer_stream) {
  if (communicator == nullptr) throw CommunicationError("NCCL is not connected");
  check_nccl(ncclCommUserRank(communicator, &rank_), "asking for the rank");
  check_nccl(ncclCommCount(communicator, &size_), "counting the ranks");
  if (transfer_stream == nullptr) return;
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  event_.reset(event, cudaEventDestroy);
}

void NcclCommunicator::order(void* earlier_stream, void* later_stream) const {
  if (!event_) return;
  check_cuda(cudaEventRecord(event_.get(), static_cast<cudaStream_t>(earlier_stream)));
  check_cuda(cudaStreamWaitEvent(static_cast<cudaStream_t>(later_stream), event_.get()));
}

void NcclCommunicator::start(std::span<const Transfer> sends, std::span<const Transfer> receives,
                             void* stream) {
  order(stream, transfer_stream_);
  auto* const queue = static_cast<cudaStream_t>(event_ ? transfer_stream_ : stream);
  check_nccl(ncclGroupStart(), "opening a batch");
  ncclResult_t result = ncclSuccess;
  for (const Transfer& send : sends) {
    if (result != ncclSuccess || send.bytes == 0) continue;
    result = ncclSend(send.data, send.bytes, ncclUint8, send.peer, communicator_, queue);
  }
  for (const Transfer& receive : receives) {
    if (result != ncclSuccess || receive.bytes == 0) continue;
    result = ncclRecv(receive.data, receive.bytes, ncclUint8, receive.peer, communicator_, queue);
  }
  const ncclResult_t launched = ncclGroupEnd();  // Even after an error, or the group stays open.
  check_nccl(result, "queueing a transfer");
  check_nccl(launched, "launching a batch");
}

void NcclCommunicator::wait(void* stream) { order(transfer_stream_, stream); }

}  // namespace seamcheck::transport
