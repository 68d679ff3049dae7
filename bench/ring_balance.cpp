// seamcheck_ring_balance: the attention kernels of each rank, timed alone, beside those of the
// unsharded case. One card thus shows what a scheme would cost on several, transfers apart.
#include <fmt/core.h>
#include <getopt.h>

#include <algorithm>
#include <array>
#include <list>
#include <numeric>
#include <random>

#include "bench/platform.hpp"
#include "cases/case.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "optimized/parallel/passes.hpp"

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
constexpr const char* kUsage = R"(Times each rank's attention kernels alone, and the unsharded case.

  --backend NAME       cuda (the default) or cpu
  --case DESCRIPTOR    An attention case (default: {})
  --rounds N           Each round times all of them once (default: 8)
)";

// The kernel calls of a case's ranks, on memory that holds normal random numbers.
class Replay {
 public:
  using Calls = std::vector<std::function<void(Context&)>>;

  explicit Replay(Platform& platform) : platform_(platform), kernels_(platform.kernels()) {}

  // Sizing a pass makes all of its calls, with true tables and strides but without data.
  Calls record(const Problem& problem, int rank, Pass pass) {
    Call call{.problem = problem, .rank = rank};
    for (const auto& specs : {problem.inputs(), problem.outputs()}) {
      for (const TensorSpec* spec : specs) {
        const Shape shape = problem.shard_shape(*spec);
        call.tensors[spec->name] = {nullptr, problem.dtype_of(*spec), shape, dense_strides(shape)};
      }
    }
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
    optimized::Kernels spies = kernels_;
    spies.attention_forward = [&](const AttentionForward& arguments, Context&) {
      keep(arguments, kernels_.attention_forward);
    };
    spies.attention_backward = [&](AttentionBackward arguments, Context&) {
      bind(arguments.d_o, "do");
      bind(arguments.dq, "dq");
      bind(arguments.dk, "dk");
      bind(arguments.dv, "dv");
      keep(arguments, kernels_.attention_backward);
    };
    pass_workspace_bytes(spies, call, pass);
    return calls;
  }

  // Call it once all calls are recorded.
  double seconds(const Calls& calls) {
    if (!workspace_) workspace_ = platform_.device().allocate(workspace_bytes_);
    const auto body = [&](Communicator&, void* stream) {
      Context context(workspace_.get(), workspace_bytes_, stream);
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
    transport::Handle& memory = tensors_[{name, view.dtype, count}];
    if (!memory) memory = random_tensor(view.dtype, count);
    view.data = memory.get();
  }

  void bind(Table<Piece>& table) {
    auto& [host, device] = tables_.emplace_back();
    host.assign(table.host, table.host + table.count);
    device = platform_.device().allocate(host.size() * sizeof(Piece));
    copy(device.get(), host.data(), host.size() * sizeof(Piece));
    table.host = host.data();
    table.device = static_cast<const Piece*>(device.get());
  }

  // An odd period keeps rows from repeating.
  transport::Handle random_tensor(DType dtype, int64_t count) {
    constexpr int64_t kPeriod = 100003;
    const std::size_t bytes = count * size_of(dtype);
    std::vector<std::byte> period(std::min(count, kPeriod) * size_of(dtype));
    std::normal_distribution<double> normal;
    for (std::size_t at = 0; at < period.size(); at += size_of(dtype)) {
      store(dtype, &period[at], normal(generator_));
    }
    transport::Handle memory = platform_.device().allocate(bytes);
    auto* start = static_cast<std::byte*>(memory.get());
    copy(start, period.data(), period.size());
    for (std::size_t done = period.size(); done < bytes; done *= 2) {
      copy(start + done, start, std::min(done, bytes - done));
    }
    return memory;
  }

  void copy(void* to, const void* from, std::size_t bytes) {
    platform_.device().copy(to, from, bytes, stream_.get());
    platform_.device().synchronize(stream_.get());
  }

  Platform& platform_;
  const optimized::Kernels kernels_;
  transport::Handle stream_ = platform_.device().make_stream();
  std::mt19937 generator_;
  std::map<std::tuple<std::string, DType, int64_t>, transport::Handle> tensors_;
  std::list<std::pair<std::vector<Piece>, transport::Handle>> tables_;
  std::size_t workspace_bytes_ = 0;
  transport::Handle workspace_;
};

// A card slows under load, so each round starts at another rank, and the first only warms up.
std::vector<double> median_milliseconds(Replay& replay, const std::vector<Replay::Calls>& entrants,
                                        std::size_t rounds) {
  const std::size_t ranks = entrants.size() - 1;
  std::vector<std::vector<double>> times(entrants.size());
  for (std::size_t round = 0; round <= rounds; ++round) {
    for (std::size_t place = 0; place <= ranks; ++place) {
      const std::size_t index = place < ranks ? (place + round) % ranks : ranks;
      const double seconds = replay.seconds(entrants[index]);
      if (round > 0) times[index].push_back(seconds * 1e3);
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& own : times) {
    std::ranges::sort(own);
    medians.push_back(std::midpoint(own[(rounds - 1) / 2], own[rounds / 2]));
  }
  return medians;
}

void compare(Platform& platform, const Problem& problem, std::size_t rounds) {
  Problem unsharded = problem;
  unsharded.sharding = {};
  std::vector<Pass> passes{Pass::forward};
  if (problem.gradients) passes.push_back(Pass::backward);

  Replay replay(platform);
  std::map<Pass, std::vector<Replay::Calls>> entrants;  // The ranks, and then the unsharded case.
  for (const Pass pass : passes) {
    for (int rank = 0; rank < problem.sharding.ranks(); ++rank) {
      entrants[pass].push_back(replay.record(problem, rank, pass));
    }
    entrants[pass].push_back(replay.record(unsharded, 0, pass));
  }
  for (const Pass pass : passes) {
    std::vector<double> times = median_milliseconds(replay, entrants[pass], rounds);
    const double whole = times.back();
    times.pop_back();
    fmt::print("{}\n", pass == Pass::forward ? "forward" : "backward");
    for (std::size_t rank = 0; rank < times.size(); ++rank) {
      fmt::print("  rank {:<4} {:9.3f} ms in {} calls\n", rank, times[rank],
                 entrants[pass][rank].size());
    }
    const auto [fastest, slowest] = std::ranges::minmax(times);
    fmt::print("  unsharded {:9.3f} ms\n  sum / unsharded {:.3f}, slowest / fastest {:.3f}\n",
               whole, std::reduce(times.begin(), times.end()) / whole, slowest / fastest);
  }
}

void run(int argc, char** argv) {
  constexpr std::array<option, 5> kOptions{{{"backend", required_argument, nullptr, 'b'},
                                            {"case", required_argument, nullptr, 'c'},
                                            {"rounds", required_argument, nullptr, 'r'},
                                            {"help", no_argument, nullptr, 'h'}}};
  bool on_cpu = false;
  std::string descriptor = kDefaultCase;
  int64_t rounds = 8;
  for (int code = 0; (code = getopt_long(argc, argv, "", kOptions.data(), nullptr)) != -1;) {
    if (code == '?') throw InvalidInput("see --help");
    if (code == 'b') on_cpu = parse_choice("--backend", optarg, {"cuda", "cpu"}) == 1;
    if (code == 'c') descriptor = optarg;
    if (code == 'r') rounds = parse_integer("--rounds", optarg);
    if (code != 'h') continue;
    fmt::print(kUsage, kDefaultCase);
    return;
  }
  if (optind < argc) throw InvalidInput(fmt::format("unexpected '{}'; see --help", argv[optind]));
  if (rounds < 1) throw InvalidInput(fmt::format("--rounds must be at least 1, not {}", rounds));
  const Case c = parse_case(descriptor);
  if (c.problem.op != "attention") {
    throw InvalidInput(fmt::format("only attention can be timed by rank, not {}", c.problem.op));
  }
  const std::unique_ptr<Platform> platform = on_cpu ? open_cpu_platform() : open_cuda_platform();
  fmt::print("{}\n", describe(c));
  for (const auto& [key, value] : platform->context()) fmt::print("{}: {}\n", key, value);
  compare(*platform, c.problem, rounds);
}

}  // namespace
}  // namespace seamcheck::bench

int main(int argc, char** argv) {
  try {
    seamcheck::bench::run(argc, argv);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "seamcheck_ring_balance: %s\n", error.what());
    return 2;
  }
}
