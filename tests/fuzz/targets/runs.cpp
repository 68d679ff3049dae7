// Google Benchmark's JSON, and the runs of a history.
#include "core/error.hpp"
#include "harness/perf/gate.hpp"
#include "harness/perf/google_benchmark.hpp"
#include "harness/perf/run_file.hpp"
#include "tests/fuzz/targets.hpp"

namespace seamcheck::fuzz {
namespace {

perf::Run stored_and_read(const perf::Run& run) try {
  return perf::parse_run(perf::serialize_run(run));
} catch (const InvalidInput& error) {
  throw std::logic_error(std::string("a run that we stored is refused: ") + error.what());
}

// What `perf add`, `perf dashboard` and `perf compare` do with a run.
void use(const perf::Run& run) {
  const perf::Run stored = stored_and_read(run);
  require(perf::is_same_measurement(stored, run), "a stored run reads back as itself");
  perf::Timeline timeline;
  for (int i = 0; i < 7; ++i) timeline.add(run);
  require(perf::judge(timeline, 6).count(perf::Outcome::slower) == 0, "a flat history is flat");
  for (const perf::Benchmark& benchmark : run.benchmarks) perf::parse_name(benchmark.name);
  const perf::Comparison comparison = perf::compare(stored, run);
  require(comparison.count(perf::Outcome::slower) == 0, "no run is slower than itself");
  perf::render_text(comparison);
  perf::render_markdown(comparison);
}

}  // namespace

void benchmark(std::string_view input) { use(perf::parse_google_benchmark(input)); }

void history(std::string_view input) { use(perf::parse_run(input)); }

}  // namespace seamcheck::fuzz
