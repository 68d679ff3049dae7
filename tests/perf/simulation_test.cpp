// Each form of the gate on simulated machines, with 20 benchmarks.
#include <cmath>
#include <iostream>
#include <numbers>
#include <random>

#include "harness/perf/paired.hpp"
#include "support.hpp"

namespace seamcheck::perf {
namespace {

constexpr int trials = 300;

// Each process has a speed of its own, as has each benchmark in it, and each repetition. With the
// chance `stalls`, a neighbour slows all of a benchmark's repetitions by up to a half.
class Machine {
 public:
  Machine(double noise, double stalls) : noise_(noise), stalls_(stalls) {}

  // Benchmark "0" takes `factor` times as long as usual.
  BenchmarkRun measure(double factor, const std::vector<std::string>& names = {}) {
    BenchmarkRun run = run_of({});
    const double process = wobble();
    for (int i = 0; i < (names.empty() ? 20 : std::ssize(names)); ++i) {
      Benchmark benchmark{names.empty() ? std::to_string(i) : names[i], std::vector<double>(10)};
      double usual = 1000 * process * wobble() * (benchmark.name == "0" ? factor : 1);
      if (uniform() < stalls_) usual *= 1 + uniform() / 2;
      for (double& time : benchmark.times) time = usual * wobble();
      run.benchmarks.push_back(std::move(benchmark));
    }
    return run;
  }

  Comparison two_files(double factor) {
    BenchmarkRun before = measure(1);
    return compare(std::move(before), measure(factor));
  }

  Comparison history(double factor) {
    Timeline timeline;
    for (int run = 0; run < 30; ++run) timeline.add(measure(1));
    timeline.add(measure(factor));
    return judge(timeline, 30);
  }

  Comparison pairs(double factor) {
    int processes_left = 400;
    const auto program = [&](double its_factor) {
      return [&, its_factor](const std::vector<std::string>& names) {
        return processes_left-- > 0 ? std::optional(measure(its_factor, names)) : std::nullopt;
      };
    };
    return compare_in_pairs(program(1), program(factor), {.seed = engine_()});
  }

 private:
  double uniform() { return (static_cast<double>(engine_() >> 11) + 0.5) / 0x1p53; }

  // Box and Muller's transform, because the standard distributions differ among libraries.
  double wobble() {
    const double radius = noise_ * std::sqrt(-2 * std::log(uniform()));
    return std::exp(radius * std::cos(2 * std::numbers::pi * uniform()));
  }

  double noise_;
  double stalls_;
  std::mt19937_64 engine_{1};
};

// How often each exit code came.
struct Counts {
  std::array<int, 3> same{};
  std::array<int, 3> slowed{};  // with one benchmark 10% slower
};

Counts simulate(Comparison (Machine::*form)(double), Machine machine) {
  Counts counts;
  for (int trial = 0; trial < trials; ++trial) {
    ++counts.same.at((machine.*form)(1).exit_code());
    ++counts.slowed.at((machine.*form)(1.1).exit_code());
  }
  std::cout << "exit codes 0, 1 and 2: unchanged " << testing::PrintToString(counts.same)
            << ", slowed " << testing::PrintToString(counts.slowed) << "\n";
  return counts;
}

// The promise is 1% of false alarms; 2% allows for sampling.
constexpr int few = trials / 50;
constexpr int most = trials * 9 / 10;

TEST(GateSimulation, EveryFormDecidesOnAQuietMachine) {
  for (const auto form : {&Machine::pairs, &Machine::history, &Machine::two_files}) {
    const Counts counts = simulate(form, {0.005, 0});
    EXPECT_GE(counts.same[0], most);
    EXPECT_LE(counts.same[1], few);
    EXPECT_GE(counts.slowed[1], most);
  }
}

TEST(GateSimulation, PairsDecideOnASharedMachine) {
  const Counts counts = simulate(&Machine::pairs, {0.03, 0.1});
  EXPECT_GE(counts.same[0], trials - few);
  EXPECT_GE(counts.slowed[1], most);
}

TEST(GateSimulation, TheOtherFormsAdmitDoubtOnASharedMachine) {
  for (const auto form : {&Machine::history, &Machine::two_files}) {
    const Counts counts = simulate(form, {0.03, 0.1});
    EXPECT_LE(counts.same[1], few);
    EXPECT_LE(counts.slowed[0], few);
  }
}

}  // namespace
}  // namespace seamcheck::perf
