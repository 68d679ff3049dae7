// seamcheck_bench: Google Benchmark over the suite, or over any case of the matrix.
#include <benchmark/benchmark.h>
#include <fmt/core.h>
#include <regex.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>
#include <limits>
#include <list>
#include <set>

#include "bench/session.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "harness/backends/backends.hpp"

namespace seamcheck::bench {

const char* commit();  // Written by the build.

namespace {

constexpr const char* kFooter =
    "Exits with 0 if all were timed, 1 if a kernel was wrong or failed, and 2 on bad usage.\n"
    "Google Benchmark's flags follow; repetitions default to 10.\n";

struct Options {
  std::vector<std::string> backends;
  std::vector<std::string> descriptors;
  bool with_peers = false;
  std::string export_folder;
  bool takes_turns = false;
  bool list = false;
  bool only_registers = false;  // For Google Benchmark's own listing.
};

bool asks_for_names(const std::string& word) {
  const std::string flag = "--benchmark_list_tests";
  return word == flag || word == flag + "=true" || word == flag + "=1";
}

void add_flags(CLI::App& app, Options& options) {
  app.add_option("--backend", options.backends,
                 "Any of cuda,cpu,reference (default: cuda where usable, else the other two)")
      ->delimiter(',')
      ->transform(CLI::IsMember({"cuda", "cpu", "reference"}, normalized));
  app.add_option("--case", options.descriptors,
                 "Times this case in place of the suite; may be repeated")
      ->allow_extra_args(false);
  app.add_flag("--with-peers", options.with_peers, "Keeps the configurations that have peers");
  app.add_option("--export", options.export_folder, "Writes their inputs to this folder");
  app.add_flag("--take-turns", options.takes_turns,
               "Before each measurement, prints \"your turn\" and waits for a line of input");
  app.add_flag("--list", options.list, "Prints each benchmark's name and descriptor");
}

std::vector<std::string> default_backends() {
  try {
    open_cuda_platform();
    return {"cuda"};
  } catch (const InvalidInput& error) {
    fmt::print(stderr, "Timing the CPU, since {}.\n", error.what());
    return {"cpu", "reference"};
  }
}

// Reads --benchmark_filter as Google Benchmark does, so that only what will run is checked.
bool passes_filter(const std::string& name) {
  const std::string filter = benchmark::GetBenchmarkFilter();
  if (filter.empty() || filter == "all") return true;
  const bool negated = filter[0] == '-';
  regex_t pattern;
  if (regcomp(&pattern, filter.c_str() + (negated ? 1 : 0), REG_EXTENDED | REG_NOSUB) != 0) {
    throw InvalidInput(fmt::format("--benchmark_filter={} is no regular expression", filter));
  }
  const bool found = regexec(&pattern, (name + "/manual_time").c_str(), 0, nullptr, 0) == 0;
  regfree(&pattern);
  return found != negated;
}

std::vector<Configuration> select(const Options& options, const std::string& backend) {
  std::vector<Configuration> selected;
  if (options.descriptors.empty()) selected = suite_of(backend);
  for (const std::string& descriptor : options.descriptors) {
    selected.push_back(configuration_of(backend, descriptor));
  }
  std::erase_if(selected, [&](const Configuration& configuration) {
    return (options.with_peers && configuration.peers == Peers::none) ||
           std::ranges::none_of(configuration.directions(), [&](Direction direction) {
             return passes_filter(configuration.name(direction));
           });
  });
  return selected;
}

void print_names(const std::vector<Configuration>& configurations) {
  for (const Configuration& configuration : configurations) {
    for (const Direction direction : configuration.directions()) {
      const std::string name = configuration.name(direction);
      if (passes_filter(name)) fmt::print("{}\t{}\n", name, describe(configuration.c));
    }
  }
}

void add_benchmark([[maybe_unused]] const std::string& name,
                   [[maybe_unused]] const std::function<void(benchmark::State&)>& body) {
  // The analyser cannot see that the library keeps what it allocates here, and reports a leak.
#ifndef __clang_analyzer__
  benchmark::RegisterBenchmark(name.c_str(), body)->UseManualTime()->Unit(benchmark::kMillisecond);
#endif
}

class Program {
 public:
  explicit Program(const Options& options) : options_(options) {}

  void add_backend(const std::string& backend, std::vector<Configuration> configurations) {
    std::unique_ptr<Platform> platform;
    if (backend == "cpu") platform = open_cpu_platform();
    if (backend == "cuda") platform = open_cuda_platform();
    if (backend == "cuda") add_context(platform->context());
    sessions_.emplace_back(std::move(configurations), std::move(platform), options_.export_folder);
    Session& session = sessions_.back();
    if (backend != "reference" && !options_.only_registers) check(session, backend);
    for (std::size_t index = 0; index < session.configurations().size(); ++index) {
      const Configuration& configuration = session.configurations()[index];
      for (const Direction direction : configuration.directions()) {
        add_benchmark(configuration.name(direction), [=, this, &session](benchmark::State& state) {
          repeat(state, session, index, direction);
        });
      }
    }
  }

  int run() {
    if (sessions_.empty()) throw InvalidInput("no benchmark matches; --list shows them all");
    add_context(open_cpu_platform()->context());
    benchmark::AddCustomContext("commit", commit());
    benchmark::RunSpecifiedBenchmarks();
    return failed_ ? 1 : 0;
  }

 private:
  static void add_context(const std::map<std::string, std::string>& entries) {
    for (const auto& [key, value] : entries) benchmark::AddCustomContext(key, value);
  }

  // Lets the caller use the idle machine. Results so far are in the file of --benchmark_out.
  void yield_to_caller() const {
    if (!options_.takes_turns) return;
    std::cout << "your turn" << std::endl;
    std::cin.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }

  void check(Session& session, const std::string& backend) {
    constexpr double kTimeoutSeconds = 600;
    session.check(open_backend({.backend = backend, .timeout_seconds = kTimeoutSeconds}),
                  [&](const Verdict& verdict, std::size_t done, std::size_t total) {
                    fmt::print(stderr, "{} {}/{}: {} in {:.1f} s: {:.150}\n", backend, done, total,
                               to_string(verdict.status), verdict.seconds, verdict.name);
                  });
    yield_to_caller();
    const Ceilings& ceilings = session.measure_ceilings();
    add_context(
        {{backend + "_peak_tflops", fmt::format("{:.4g}", ceilings.flops_per_second / 1e12)},
         {backend + "_copy_gb_per_second",
          fmt::format("{:.4g}", ceilings.bytes_per_second / 1e9)}});
  }

  void repeat(benchmark::State& state, Session& session, std::size_t index, Direction direction) {
    if (const Configuration* next = &session.configurations()[index]; next != current_) {
      for (Session& any : sessions_) any.release();
      yield_to_caller();
      current_ = next;
    }
    Timing total;
    try {
      session.load(index);
      while (state.KeepRunning()) {
        const Timing timing = session.time(direction);
        state.SetIterationTime(timing.seconds);
        total.seconds += timing.seconds;
        total.host_seconds += timing.host_seconds;
      }
    } catch (const std::exception& error) {
      state.SkipWithError(error.what());
      failed_ = true;
      return;
    }
    const auto count = static_cast<double>(state.iterations());
    const Timing mean{total.seconds / count, total.host_seconds / count};
    for (const auto& [name, value] : session.counters(direction, mean))
      state.counters[name] = value;
  }

  const Options& options_;
  std::list<Session> sessions_;
  const Configuration* current_ = nullptr;
  bool failed_ = false;
};

int run(int argc, char** argv) {
  // The caller's flags come later, and so override these.
  std::vector<std::string> words{argv[0], "--benchmark_repetitions=10",
                                 "--benchmark_min_time=0.001",
                                 "--benchmark_display_aggregates_only=true"};
  words.insert(words.end(), argv + 1, argv + argc);
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  auto count = static_cast<int>(words.size());
  // Static, since Google Benchmark answers --help through a plain function.
  static Options options;
  static CLI::App app("Checks each configuration against the reference, then times it.", argv[0]);
  add_flags(*app.footer(kFooter), options);
  benchmark::Initialize(&count, arguments.data(), [] {
    fmt::print("{}", app.help());
    benchmark::PrintDefaultHelp();
  });
  try {
    app.parse(count, arguments.data());
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  options.only_registers = std::ranges::any_of(words, asks_for_names);

  Program program(options);
  std::set<std::string> seen;
  for (const std::string& backend :
       options.backends.empty() ? default_backends() : options.backends) {
    if (!seen.insert(backend).second) continue;
    std::vector<Configuration> selected = select(options, backend);
    if (options.list) {
      print_names(selected);
    } else if (!selected.empty()) {
      program.add_backend(backend, std::move(selected));
    }
  }
  return options.list ? 0 : program.run();
}

}  // namespace
}  // namespace seamcheck::bench

int main(int argc, char** argv) {
  try {
    return seamcheck::bench::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "seamcheck_bench: %s\n", error.what());
    return 2;
  }
}
