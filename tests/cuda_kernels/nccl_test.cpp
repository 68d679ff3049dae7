#include "optimized/transport/nccl.hpp"

#include <gmock/gmock.h>
#include <nccl.h>

#include "tests/cuda_kernels/card.hpp"

namespace seamcheck::test {
namespace {

using Nccl = OnCard;

// One card holds one rank, which sends to itself.
TEST_F(Nccl, TheCallersCommunicatorMovesBytesInStreamOrder) {
  constexpr std::size_t kBytes = std::size_t{1} << 24;
  const int card = device().index();
  ncclComm_t given = nullptr;
  ASSERT_EQ(ncclCommInitAll(&given, 1, &card), ncclSuccess);
  const transport::Handle stream = device().make_stream();
  const transport::Handle side = device().make_stream();
  const transport::Handle from = device().allocate(kBytes);
  const transport::Handle to = device().allocate(kBytes);
  uint8_t value = 0;
  for (void* transfer_stream : {side.get(), static_cast<void*>(nullptr)}) {
    transport::NcclCommunicator communicator(given, transfer_stream);
    EXPECT_EQ(communicator.rank(), 0);
    EXPECT_EQ(communicator.size(), 1);
    device().fill(from.get(), ++value, kBytes, stream.get());
    communicator.start(std::vector<Transfer>{{}, {0, from.get(), kBytes}},
                       std::vector<Transfer>{{}, {0, to.get(), kBytes}}, stream.get());
    communicator.wait(stream.get());
    device().fill(from.get(), 0, kBytes, stream.get());
    std::vector<uint8_t> got(kBytes);
    device().copy(got.data(), to.get(), kBytes, stream.get());
    device().synchronize(stream.get());
    EXPECT_EQ(std::ranges::count(got, value), kBytes);
  }
  ncclCommDestroy(given);
}

}  // namespace
}  // namespace seamcheck::test
