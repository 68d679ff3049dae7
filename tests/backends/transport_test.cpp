#include <gmock/gmock.h>

#include <array>
#include <future>

#include "harness/transport/thread_ranks.hpp"
#include "optimized/transport/subgroup.hpp"
#include "tests/backends/lazy_device.hpp"

namespace seamcheck::transport {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

void start_passing(Communicator& ring, int& outgoing, int& incoming, void* stream) {
  const Transfer send{(ring.rank() + 1) % ring.size(), &outgoing, sizeof(int)};
  const Transfer receive{(ring.rank() + ring.size() - 1) % ring.size(), &incoming, sizeof(int)};
  ring.start({&send, 1}, {&receive, 1}, stream);
}

TEST(ThreadRanks, TransfersMatchInOrderAcrossBatches) {
  std::array<int, 2> received{};
  ThreadRanks().run(2, [&](Communicator& communicator, void* stream) {
    std::array<int, 2> sent{10, 20};
    if (communicator.rank() == 0) {
      const std::vector<Transfer> sends{{1, &sent[0], 4}, {1, nullptr, 0}, {1, &sent[1], 4}};
      communicator.start(sends, {}, stream);
      communicator.wait(stream);
      return;
    }
    for (const Transfer receive :
         {Transfer{0, &received[0], 4}, {0, nullptr, 0}, {0, &received[1], 4}}) {
      communicator.start({}, {&receive, 1}, stream);
      communicator.wait(stream);
    }
  });
  EXPECT_THAT(received, ElementsAre(10, 20));
}

TEST(ThreadRanks, SubgroupsExchangeAmongThemselves) {
  std::array<int, 6> received{};
  ThreadRanks().run(6, [&](Communicator& world, void* stream) {
    int own = world.rank();
    Subgroup group(world, own % 2 == 0 ? std::vector{0, 2, 4} : std::vector{5, 3, 1});
    start_passing(group, own, received[own], stream);
    group.wait(stream);
  });
  EXPECT_THAT(received, ElementsAre(4, 3, 0, 5, 2, 1));
}

TEST(ThreadRanks, MisuseIsNamedAndTheNextRunWorks) {
  ThreadRanks ranks;
  const Transfer stranger{2, nullptr, 0};
  const std::pair<ThreadRanks::Body, const char*> cases[] = {
      {[&](Communicator& all, void* stream) {
         all.start({&stranger, 1}, {}, stream);
       },
       "peer 2"},
      {[](Communicator& all, void* stream) { all.wait(stream); }, "no batch in flight"},
      {[](Communicator& all, void* stream) {
         all.start({}, {}, stream);
         all.start({}, {}, stream);
       },
       "still in flight"},
      {[](Communicator& /*all*/, void* /*stream*/) { throw 1; }, "not a std::exception"}};
  for (const auto& misuse : cases) {
    EXPECT_THAT([&] { ranks.run(2, misuse.first); },
                ThrowsMessage<CommunicationError>(HasSubstr(misuse.second)));
  }
  EXPECT_NO_THROW(ranks.run(2, [](Communicator& /*all*/, void* /*stream*/) {}));
}

TEST(ThreadRanks, ALateRankIsNamedBeforeItReturns) {
  std::promise<void> released;
  const auto body = [&](Communicator& /*all*/, void* /*stream*/) { released.get_future().wait(); };
  const Deadline deadline{0.05, [&](const std::string& /*message*/) { released.set_value(); }};
  EXPECT_THAT([&] { ThreadRanks().run(1, body, deadline); },
              ThrowsMessage<CommunicationError>(HasSubstr("rank 0 did not answer")));
}

// Each step makes its value in a kernel, and spoils both buffers as soon as the rules allow.
TEST(ThreadRanks, StreamsOrderTransfersAgainstKernels) {
  constexpr int kRanks = 5;
  struct State {
    int held = 0, outgoing = -1, incoming = -1;
  };
  std::array<State, kRanks> states{};
  LazyDevice device;
  ThreadRanks(device).run(kRanks, [&](Communicator& ring, void* stream) {
    State& own = states[ring.rank()];
    own.held = 100 * ring.rank();
    for (int step = 0; step < 3 * kRanks + 1; ++step) {
      device.launch(stream, [&own] { own = {.outgoing = own.held + 1}; });
      start_passing(ring, own.outgoing, own.incoming, stream);
      ring.wait(stream);
      device.launch(stream, [&own] { own = {.held = own.incoming}; });
    }
  });
  for (int rank = 0; rank < kRanks; ++rank) {
    EXPECT_EQ(states[(rank + 1) % kRanks].held, 100 * rank + 3 * kRanks + 1);
  }
}

TEST(ThreadRanks, ATransferDoesNotWaitForAPeersLaterKernels) {
  LazyDevice device;
  std::array<int, 2> outgoing{1, 2};
  std::array<int, 2> incoming{};
  bool computed = false;
  std::promise<bool> computed_on_arrival;
  ThreadRanks(device).run(2, [&](Communicator& ring, void* stream) {
    const int rank = ring.rank();
    start_passing(ring, outgoing[rank], incoming[rank], stream);
    if (rank == 0) device.launch(stream, [&] { computed = true; });
    ring.wait(stream);
    if (rank == 0) {
      EXPECT_FALSE(computed_on_arrival.get_future().get());
    } else {
      device.synchronize(stream);
      computed_on_arrival.set_value(computed);
    }
  });
  EXPECT_TRUE(computed);
  EXPECT_THAT(incoming, ElementsAre(2, 1));
}

}  // namespace
}  // namespace seamcheck::transport
