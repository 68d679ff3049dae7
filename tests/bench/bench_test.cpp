#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "bench/session.hpp"
#include "harness/backends/backends.hpp"

namespace seamcheck::bench {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// Claims success, and writes nothing.
class IdleExecutor : public Executor {
 public:
  const BackendInfo& info() const override { return info_; }
  Outcome supports(const Job& /*job*/) override { return {}; }
  Outcome run(const Job& /*job*/) override { return {}; }
  std::span<std::byte> arena(std::size_t bytes) override {
    memory_ = transport::host_device().allocate(bytes);
    return {static_cast<std::byte*>(memory_.get()), bytes};
  }

 private:
  BackendInfo info_{.name = "idle"};
  transport::Handle memory_;
};

Session session_of(const std::string& descriptor) {
  return {{configuration_of("cpu", descriptor)}, open_cpu_platform()};
}

TEST(Session, AWrongKernelGetsNoTime) {
  Session session = session_of("attention lens=9 causal=1");
  session.check([](int /*threads*/) { return std::make_unique<IdleExecutor>(); });
  EXPECT_THAT([&] { session.load(0); }, ThrowsMessage<std::runtime_error>(HasSubstr("fail")));
}

TEST(Session, ARightKernelGetsItsCounters) {
  Session session = session_of("attention lens=4 hq=2 hkv=1 d=8 causal=1 cp=2 grad=1");
  session.check(open_backend({.backend = "cpu"}));
  session.load(0);
  EXPECT_GT(session.time(Direction::backward).seconds, 0);
  const Counters counters = session.counters(Direction::backward, {.seconds = 1});
  EXPECT_DOUBLE_EQ(counters.at("tflops"), 10 * 2 * (5 * 2 * 8) * 1e-12);
  EXPECT_GT(counters.at("workspace_bytes"), 0);
  EXPECT_LT(counters.at("error_over_limit"), 1);
}

TEST(Work, CountsEachTensorOnce) {
  const Problem roll = parse_case("roll dtype=bf16 lens=10 c=3 grad=1").problem;
  EXPECT_EQ(work_of(roll, Direction::forward).bytes, 2 * 10 * 3 * 2);
  EXPECT_EQ(work_of(roll, Direction::backward).bytes, 2 * 10 * 3 * 2);
  const Problem conv = parse_case("conv1d lens=10 c=3 w=4 grad=1").problem;
  EXPECT_EQ(work_of(conv, Direction::backward).bytes, 3 * 10 * 3 * 2 + 2 * 3 * 4 * 4);
}

TEST(Work, AGatherIsACopyOfTheWholeOnEachRank) {
  const Problem partition = parse_case("partition dtype=bf16 lens=12 c=5 cp=3 grad=1").problem;
  EXPECT_EQ(work_of(partition, Direction::forward).bytes, 2 * 12 * 5 * 2);
  EXPECT_EQ(work_of(partition, Direction::backward).bytes, 3 * 2 * 12 * 5 * 2);
}

TEST(Work, CountsOnlyThePairsThatAreSeen) {
  const auto pairs = [](const std::string& descriptor) {
    return work_of(parse_case(descriptor + " hq=1 d=8").problem, Direction::forward).flops / 32;
  };
  EXPECT_EQ(pairs("attention lens=5"), 25);
  EXPECT_EQ(pairs("attention lens=5 causal=1 window_left=1"), 9);
  EXPECT_EQ(pairs("qsa_attention lens=7 block_size=2 topk=1"), 1 + 2 + 3 + 2 + 3 + 2 + 3);
}

TEST(Suite, CoversEveryOpRaggedShardedAndSwept) {
  for (const auto& [backend, size] : {std::pair{"cuda", 115}, {"cpu", 72}}) {
    const std::vector<Configuration> suite = suite_of(backend);
    EXPECT_EQ(suite.size(), size) << backend;
    for (const Signature& op : signatures()) {
      std::set<std::string> names;
      std::set<int64_t> lengths;
      for (const Configuration& configuration : suite) {
        if (configuration.c.problem.op != op.name) continue;
        EXPECT_EQ(configuration.directions().size(), op.has_gradients() ? 2 : 1);
        EXPECT_TRUE(names.insert(configuration.name(Direction::forward)).second);
        lengths.insert(configuration.c.problem.layout.tokens());
      }
      for (const char* part : {"/ragged:", "/cp:2/", "/cp:8/"}) {
        EXPECT_THAT(names, testing::Contains(HasSubstr(part))) << op.name << " on " << backend;
      }
      EXPECT_TRUE(std::ranges::any_of(lengths, [&](int64_t n) { return lengths.contains(10 * n); }))
          << op.name << " on " << backend;
    }
  }
}

TEST(Overlap, IsTheJaccardIndexOfNeighbours) {
  const Tensor blocks(DType::int32, {3, 3}, {0, 1, -1, 1, 0, 2, 5, -1, -1});
  EXPECT_DOUBLE_EQ(selection_overlap(blocks), (2.0 / 3 + 0) / 2);
}

}  // namespace
}  // namespace seamcheck::bench
