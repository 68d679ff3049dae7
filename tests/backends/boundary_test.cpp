// A problem must reach a backend unchanged, through the protocol and through the C table.
#include <gmock/gmock.h>

#include "core/error.hpp"
#include "core/plugin_bridge.hpp"
#include "harness/backends/runner/rank_work.hpp"

namespace seamcheck::backends {
namespace {

struct Recorder final : Backend {
  std::string name() const override { return "recorder"; }
  uint32_t flags() const override { return 0; }
  void check_support(const Call& call) const override { seen = call; }
  std::size_t workspace_bytes(const Call& /*call*/) const override { return 12; }
  void run(Call& /*call*/) const override { throw 1; }

  mutable Call seen;
};

std::vector<Problem> awkward_problems() {
  const Layout batch{Format::sbhd, {3, 0}, {4, 4}};
  return {{.op = "attention",
           .layout = batch,
           .key_layout = Layout{Format::sbhd, {5, 1}, {6, 6}},
           .parameters = {{"scale", 1.0}, {"align", "top_left"}},
           .gradients = true,
           .deterministic = true,
           .ignored_offsets = {0, 1, 9}},
          {.op = "gdn",
           .dtype = DType::fp16,
           .layout = {Format::thd, {7, 0, 9}, {7, 0, 5}, 3},  // Invalid, and still carried.
           .sharding = {3, 2, Partition::striped},
           .scheme = Scheme::state_passing,
           .extras = {"h0", "dht"},
           .gradients = true},
          {.op = "roll",
           .dtype = DType::int64,
           .parameters = {{"fill", int64_t{-9007199254740993}}},
           .extras = {"sum"}}};
}

// Ranks 0 and 1 are alike, and rank 2 differs.
Job job_for(const Problem& problem) {
  Job job{.problem = problem, .workspace_fill = 3, .expect_refusal = true};
  for (const int64_t begin : {0, 4096, 8192}) {
    std::vector<Slot> slots;
    for (const auto& specs : {problem.inputs(), problem.outputs()}) {
      for (const TensorSpec* spec : specs) {
        slots.push_back({spec->name,
                         problem.dtype_of(*spec),
                         {begin / 8192, 2},
                         {6, 1},
                         begin + 8 * static_cast<int64_t>(slots.size())});
      }
    }
    job.ranks.push_back({begin, begin + 4096, slots});
  }
  return job;
}

TEST(Boundary, AProblemArrivesWholeWithItsDefaults) {
  const auto recorder = std::make_shared<Recorder>();
  const ExportedBackend exported(recorder);
  for (Problem problem : awkward_problems()) {
    const Job sent = job_for(problem);
    const Job job = decode_request(encode(Order{}, sent)).job;
    for (const ParameterSpec& spec : problem.signature().parameters) {
      // The recorder lists no features, so it is told of no later option.
      if (!knows_parameter(first_features(), problem.signature(), spec)) continue;
      problem.parameters.emplace(spec.name, problem.value(spec.name));
    }
    for (int rank = 0; rank < 3; ++rank) {
      import_backend(exported.table())->check_support(describe_call(job, rank));
      EXPECT_TRUE(recorder->seen.problem == problem) << problem.op;
      EXPECT_EQ(recorder->seen.rank, rank);
      for (std::size_t i = 0; i < sent.ranks[rank].slots.size(); ++i) {
        const Slot& slot = sent.ranks[rank].slots[i];
        const TensorRef& seen = recorder->seen.tensors.at(slot.name);
        EXPECT_EQ(std::tie(seen.dtype, seen.shape, seen.strides),
                  std::tie(slot.dtype, slot.shape, slot.strides));
        EXPECT_EQ(job.ranks[rank].slots[i].offset, slot.offset);
      }
    }
  }
}

TEST(Boundary, AnyExceptionCrossesAsAStatus) {
  const ExportedBackend exported(std::make_shared<Recorder>());
  const auto backend = import_backend(exported.table());
  Call call{.problem = {.op = "roll"}};
  EXPECT_EQ(backend->workspace_bytes(call), 12);
  EXPECT_THROW(backend->run(call), std::runtime_error);
}

TEST(Boundary, ABadTableIsRefused) {
  const ExportedBackend exported(std::make_shared<Recorder>());
  SeamcheckBackend later = *exported.table();
  ++later.abi_version;
  SeamcheckBackend incomplete = *exported.table();
  incomplete.run = nullptr;
  EXPECT_THROW(import_backend(nullptr), InvalidInput);
  EXPECT_THROW(import_backend(&later), InvalidInput);
  EXPECT_THROW(import_backend(&incomplete), InvalidInput);
}

TEST(Boundary, AHugeJobGetsMoreTime) {
  EXPECT_EQ(time_limit({.ranks = {{0, 1 << 20}}}, 60), 60);
  EXPECT_EQ(time_limit({.ranks = {{0, 1 << 30}}}, 60), 32 * 60);
}

}  // namespace
}  // namespace seamcheck::backends
