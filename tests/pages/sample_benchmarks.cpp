// 20 short benchmarks for trying the gate. With SLOW=N in the environment, number N does 10% more
// work.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <unordered_set>
#include <vector>

namespace {

using Values = std::vector<double>;

double dot(const Values& x) { return std::inner_product(x.begin(), x.end(), x.begin(), 0.0); }

double log_sum_exp(const Values& x) {
  double sum = 0;
  for (const double value : x) sum += std::exp(value);
  return std::log(sum);
}

double sort(const Values& x) {
  Values sorted = x;
  std::sort(sorted.begin(), sorted.end());
  return sorted.front();
}

double distinct(const Values& x) {
  return static_cast<double>(std::unordered_set<double>(x.begin(), x.end()).size());
}

double print(const Values& x) {
  std::string text;
  for (const double value : x) text += std::to_string(value);
  return static_cast<double>(text.size());
}

int registered = 0;

template <double (*work)(const Values&)>
void repeat(benchmark::State& state) {
  std::mt19937 engine(1);
  Values values(state.range(1));
  for (double& value : values) value = std::generate_canonical<double, 53>(engine);
  const char* slow = std::getenv("SLOW");
  const int calls = slow != nullptr && slow == std::to_string(state.range(0)) ? 11 : 10;
  while (state.KeepRunning()) {
    for (int call = 0; call < calls; ++call) {
      benchmark::ClobberMemory();
      benchmark::DoNotOptimize(work(values));
    }
  }
}

void sizes(benchmark::internal::Benchmark* family) {
  for (const int size : {32, 64, 128, 256}) family->Args({registered++, size});
}

// Their names hold characters that a filter must escape.
BENCHMARK(repeat<dot>)->Name("dot(x, x)")->Apply(sizes);
BENCHMARK(repeat<log_sum_exp>)->Name("log_sum_exp[fp64]")->Apply(sizes);
BENCHMARK(repeat<sort>)->Name("sort<double*>")->Apply(sizes);
BENCHMARK(repeat<distinct>)->Name("distinct{c++}")->Apply(sizes);
BENCHMARK(repeat<print>)->Name("print")->Apply(sizes);

}  // namespace

BENCHMARK_MAIN();
