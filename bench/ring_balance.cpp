// seamcheck_ring_balance: the attention kernels of each rank, timed alone, beside those of the
// unsharded case. One card thus shows what a scheme would cost on several, transfers apart.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <list>
#include <numeric>
#include <random>

#include "bench/device_case.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "harness/perf/statistics.hpp"

namespace seamcheck::bench {
namespace {

using optimized::AttentionBackward;
using optimized::AttentionForward;
using optimized::Context;
using optimized::Pass;
using optimized::Piece;
using optimized::Table;
using optimized::View;

constexpr const char* kDefaultCase =
    "attention format=thd dtype=bf16 lens=65536 hq=32 hkv=8 d=128 causal=1 cp=8 scheme=ring grad=1";

// The kernel calls of a case's ranks, on memory that holds normal random numbers.
class Replay {
 public:
  using Calls = std::vector<std::function<void(Context&)>>;

  explicit Replay(Platform& platform) : platform_(platform), kernels_(platform.kernels()) {}

  // Sizing a pass makes all of its calls, with true tables and strides but without data.
  Calls record(const Problem& problem, int rank, Pass pass) {
    const Call call = dense_call(problem, rank);
    Calls calls;
    const auto keep = [&](auto arguments, const auto& kernel) {
      bind(arguments.q, "q");
      bind(arguments.k, "k");
      bind(arguments.v, "v");
      bind(arguments.o, "o");
      bind(arguments.lse, fmt::format("lse of {} in {}", rank, problem.sharding.ranks()));
      bind(arguments.queries);
      bind(arguments.keys);
      Context sizing;
      kernel(arguments, sizing);
      workspace_bytes_ = std::max(workspace_bytes_, sizing.peak());
      calls.emplace_back([arguments, &kernel](Context& context) { kernel(arguments, context); });
    };
    optimized::Kernels recorders = kernels_;
    recorders.attention_forward = [&](const AttentionForward& arguments, Context&) {
      keep(arguments, kernels_.attention_forward);
    };
    recorders.attention_backward = [&](AttentionBackward arguments, Context&) {
      bind(arguments.d_o, "do");
      bind(arguments.dq, "dq");
      bind(arguments.dk, "dk");
      bind(arguments.dv, "dv");
      keep(arguments, kernels_.attention_backward);
    };
    recorders.read_offsets = nullptr;  // So that the host has the tables, on one rank too.
    const optimized::CallPlan plan(recorders, call);
    calls.clear();  // Those that planning made.
    plan.workspace_bytes(call, pass);
    return calls;
  }

  // Call it once all calls are recorded.
  double seconds(const Calls& calls) {
    if (workspace_ == nullptr) workspace_ = memory_.allocate(workspace_bytes_);
    const auto body = [&](Communicator&, void* stream) {
      Context context(workspace_, workspace_bytes_, stream);
      for (const auto& call : calls) call(context);
    };
    return platform_.time(1, body).seconds;
  }

 private:
  // Views of one name, type and size share their memory.
  void bind(View& view, const std::string& name) {
    const int64_t count =
        std::max<int64_t>(view.offset(view.batch - 1, view.tokens - 1, view.heads - 1), 0) +
        view.dim;
    void*& memory = tensors_[{name, view.dtype, count}];
    if (memory == nullptr) memory = random_tensor(view.dtype, count);
    view.data = memory;
  }

  void bind(Table<Piece>& table) {
    const auto& host = tables_.emplace_back(table.host, table.host + table.count);
    void* const device = memory_.allocate(host.size() * sizeof(Piece));
    memory_.copy(device, host.data(), host.size() * sizeof(Piece));
    table.host = host.data();
    table.device = static_cast<const Piece*>(device);
  }

  // An odd period keeps rows from repeating.
  void* random_tensor(DType dtype, int64_t count) {
    constexpr int64_t kPeriod = 100003;
    const std::size_t bytes = count * size_of(dtype);
    std::vector<std::byte> period(std::min(count, kPeriod) * size_of(dtype));
    std::normal_distribution<double> normal;
    for (std::size_t at = 0; at < period.size(); at += size_of(dtype)) {
      store(dtype, &period[at], normal(generator_));
    }
    auto* start = static_cast<std::byte*>(memory_.allocate(bytes));
    memory_.copy(start, period.data(), period.size());
    for (std::size_t done = period.size(); done < bytes; done *= 2) {
      memory_.copy(start + done, start, std::min(done, bytes - done));
    }
    return start;
  }

  Platform& platform_;
  const optimized::Kernels kernels_;
  DeviceMemory memory_{platform_.device()};
  std::mt19937 generator_;
  std::map<std::tuple<std::string, DType, int64_t>, void*> tensors_;
  std::list<std::vector<Piece>> tables_;
  std::size_t workspace_bytes_ = 0;
  void* workspace_ = nullptr;
};

// A card slows under load, so each round starts at another rank, and the first only warms up.
std::vector<double> median_milliseconds(Replay& replay,
                                        const std::vector<Replay::Calls>& recordings,
                                        std::size_t rounds) {
  const std::size_t ranks = recordings.size() - 1;
  std::vector<std::vector<double>> times(recordings.size());
  for (std::size_t round = 0; round <= rounds; ++round) {
    for (std::size_t place = 0; place <= ranks; ++place) {
      const std::size_t index = place < ranks ? (place + round) % ranks : ranks;
      const double seconds = replay.seconds(recordings[index]);
      if (round > 0) times[index].push_back(seconds * 1e3);
    }
  }
  std::vector<double> medians(times.size());
  std::ranges::transform(times, medians.begin(), perf::median);
  return medians;
}

void compare(Platform& platform, const Problem& problem, std::size_t rounds) {
  Problem unsharded = problem;
  unsharded.sharding = {};
  std::vector<Pass> passes{Pass::forward};
  if (problem.gradients) passes.push_back(Pass::backward);

  Replay replay(platform);
  std::map<Pass, std::vector<Replay::Calls>> recordings;  // The ranks, and then the unsharded case.
  for (const Pass pass : passes) {
    for (int rank = 0; rank < problem.sharding.ranks(); ++rank) {
      recordings[pass].push_back(replay.record(problem, rank, pass));
    }
    recordings[pass].push_back(replay.record(unsharded, 0, pass));
  }
  for (const Pass pass : passes) {
    std::vector<double> times = median_milliseconds(replay, recordings[pass], rounds);
    const double whole = times.back();
    times.pop_back();
    fmt::print("{}\n", pass == Pass::forward ? "forward" : "backward");
    for (std::size_t rank = 0; rank < times.size(); ++rank) {
      fmt::print("  rank {:<4} {:9.3f} ms in {} calls\n", rank, times[rank],
                 recordings[pass][rank].size());
    }
    const auto [fastest, slowest] = std::ranges::minmax(times);
    fmt::print("  unsharded {:9.3f} ms\n  sum / unsharded {:.3f}, slowest / fastest {:.3f}\n",
               whole, std::reduce(times.begin(), times.end()) / whole, slowest / fastest);
  }
}

int run(int argc, char** argv) {
  std::string backend = "cuda";
  std::string descriptor = kDefaultCase;
  int rounds = 8;
  CLI::App app("Times each rank's attention kernels alone, and the unsharded case.");
  app.option_defaults()->always_capture_default();
  app.add_option("--backend", backend)->transform(CLI::IsMember({"cuda", "cpu"}, normalized));
  app.add_option("--case", descriptor, "An attention case");
  app.add_option("--rounds", rounds, "Each round times all of them once")
      ->check(CLI::Range(1, 1'000'000));
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  const Case c = parse_case(descriptor);
  if (c.problem.op != "attention") {
    throw InvalidInput(fmt::format("only attention can be timed by rank, not {}", c.problem.op));
  }
  const std::unique_ptr<Platform> platform =
      backend == "cpu" ? open_cpu_platform() : open_cuda_platform();
  fmt::print("{}\n", describe(c));
  for (const auto& [key, value] : platform->context()) fmt::print("{}: {}\n", key, value);
  compare(*platform, c.problem, rounds);
  return 0;
}

}  // namespace
}  // namespace seamcheck::bench

int main(int argc, char** argv) {
  try {
    return seamcheck::bench::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "seamcheck_ring_balance: %s\n", error.what());
    return 2;
  }
}
