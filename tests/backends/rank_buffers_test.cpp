#include "harness/backends/runner/rank_buffers.hpp"

#include <gmock/gmock.h>

#include "harness/backends/runner/rank_work.hpp"
#include "tests/backends/lazy_device.hpp"

namespace seamcheck::backends {
namespace {

// q and k interleave; o stands alone; lse is empty.
class RankMemory : public testing::Test {
 protected:
  void load(RankBuffers& buffers) {
    bytes_[256 + 4] = std::byte{7};
    call_.workspace_bytes = 10;
    call_.stream = stream_.get();
    buffers.load(call_, job_.ranks[0], bytes_.data(), 0xEE);
    device_.synchronize(call_.stream);
  }
  uint8_t* data(const std::string& name) { return static_cast<uint8_t*>(call_.tensors[name].data); }

  Job job_{.ranks = {{1024,
                      2048,
                      {{"o", DType::fp32, {3}, {1}, 1536, true},
                       {"k", DType::fp16, {3, 2}, {4, 1}, 1284},
                       {"q", DType::fp16, {3, 2}, {4, 1}, 1280},
                       {"lse", DType::fp32, {0, 2}, {2, 1}, 1792, true}}}}};
  std::vector<std::byte> bytes_ = std::vector<std::byte>(1024);
  Call call_ = describe_call(job_, 0);
  LazyDevice device_;
  transport::Handle stream_ = device_.make_stream();
};

TEST_F(RankMemory, TheWholeRangeGoesToTheDeviceAndBack) {
  RankBuffers buffers(device_, false);
  load(buffers);
  EXPECT_EQ(data("k")[0], 7);
  data("o")[12] = 9;  // In its guard band.
  EXPECT_EQ(bytes_[512 + 12], std::byte{0});
  EXPECT_TRUE(buffers.unload(call_));
  EXPECT_EQ(bytes_[512 + 12], std::byte{9});

  load(buffers);
  static_cast<uint8_t*>(call_.workspace)[10] = 0;
  EXPECT_FALSE(buffers.unload(call_));
  EXPECT_EQ(device_.allocations.size(), 2);
}

TEST_F(RankMemory, ExactAllocationsFitEachGroupOfTensors) {
  RankBuffers buffers(device_, true);
  load(buffers);
  EXPECT_THAT(device_.allocations, testing::ElementsAre(24, 12, 0, 10));
  EXPECT_EQ(data("k"), data("q") + 4);
  EXPECT_EQ(data("k")[0], 7);
  EXPECT_EQ(static_cast<uint8_t*>(call_.workspace)[9], 0xEE);
  data("o")[11] = 9;
  EXPECT_TRUE(buffers.unload(call_));
  EXPECT_EQ(bytes_[512 + 11], std::byte{9});
}

}  // namespace
}  // namespace seamcheck::backends
