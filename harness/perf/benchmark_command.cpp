#include "harness/perf/benchmark_command.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <future>

#include "core/error.hpp"
#include "core/files.hpp"
#include "harness/perf/google_benchmark.hpp"

namespace seamcheck::perf {
namespace {

namespace fs = std::filesystem;
using Deadline = std::chrono::steady_clock::time_point;

// The arguments are the log, the command and its further flags. A guard kills the process group
// when our end of its standard input closes, which also happens if we are killed.
constexpr const char* launcher = R"(exec 3<&0 </dev/null >"$1" 2>&1
{ read -r line <&3; kill -s KILL 0; } &
command=$2; shift 2
exec /bin/sh -c "$command \"\$@\"" sh "$@" 3<&-)";

// Google Benchmark's regular expressions may be libstdc++'s, which refuses long ones.
constexpr std::size_t max_filter_bytes = 20000;

struct TemporaryFolder {
  TemporaryFolder() {
    std::string pattern = fs::temp_directory_path() / "seamcheck-ab-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) throw_system_error("make a temporary folder");
    path = pattern;
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  fs::path path;
};

std::string filter_for(const std::vector<std::string>& names) {
  std::string filter;
  for (const std::string& name : names) {
    filter += filter.empty() ? "^" : "|^";
    for (const char c : name) {
      if (std::strchr(R"(\^$.|?*+()[{)", c) != nullptr) filter += '\\';
      filter += c;
    }
    filter += '$';
  }
  return filter;
}

// The status of waitpid, or nothing if the deadline came first.
std::optional<int> run_until(std::vector<std::string> words, Deadline deadline) {
  std::array<int, 2> ends{-1, -1};
  const FileDescriptor guard_end(pipe2(ends.data(), O_CLOEXEC) == 0 ? ends[0] : -1, "make a pipe");
  FileDescriptor our_end(ends[1], "make a pipe");
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, guard_end.get(), STDIN_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t child = -1;
  const int error =
      posix_spawn(&child, words[0].c_str(), &actions, &attributes, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start a shell");

  std::future<int> ended = std::async(std::launch::async, [child] {
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
    }
    return status;
  });
  const bool in_time = ended.wait_until(deadline) == std::future_status::ready;
  our_end = FileDescriptor();
  const int status = ended.get();
  return in_time ? std::optional(status) : std::nullopt;
}

std::string last_words(const fs::path& log) {
  std::string text = read_file(log);
  text.erase(text.find_last_not_of(" \n") + 1);
  std::ranges::replace(text, '\n', ' ');
  return text.empty() ? "" : ", after: " + text.substr(text.size() - std::min(text.size(), 300UL));
}

std::optional<Run> measure(const std::string& command, const std::vector<std::string>& names,
                           Deadline deadline) {
  if (std::chrono::steady_clock::now() >= deadline) return std::nullopt;
  const TemporaryFolder folder;
  const fs::path log = folder.path / "log";
  const fs::path results = folder.path / "results.json";
  std::vector<std::string> words = {"/bin/sh",
                                    "-c",
                                    launcher,
                                    "sh",
                                    log,
                                    command,
                                    "--benchmark_out=" + results.string(),
                                    "--benchmark_out_format=json"};
  if (const std::string filter = filter_for(names);
      !filter.empty() && filter.size() <= max_filter_bytes) {
    words.push_back("--benchmark_filter=" + filter);
  }
  const std::optional<int> status = run_until(std::move(words), deadline);
  if (!status) return std::nullopt;

  const int code = WIFSIGNALED(*status) ? 128 + WTERMSIG(*status) : WEXITSTATUS(*status);
  if (code == 126 || code == 127) {
    throw InvalidInput(fmt::format("cannot start '{}'{}", command, last_words(log)));
  }
  try {
    Run run = read_google_benchmark(results);
    const auto has_error = [](const Benchmark& benchmark) { return !benchmark.error.empty(); };
    if (code == 0 || (code < 128 && std::ranges::any_of(run.benchmarks, has_error))) return run;
  } catch (const InvalidInput& error) {
    if (code == 0) {
      throw InvalidInput(fmt::format("'{}' wrote no results to --benchmark_out ({}){}", command,
                                     error.what(), last_words(log)));
    }
  }
  throw ProgramFailure(fmt::format("ended with status {}{}", code, last_words(log)));
}

}  // namespace

Program benchmark_command(const std::string& command, Deadline deadline) {
  // After a final newline, the appended flags would be a command of their own.
  const std::string trimmed = command.substr(0, command.find_last_not_of(" \t\r\n") + 1);
  if (trimmed.empty()) throw InvalidInput("a benchmark command is empty");
  return [=](const std::vector<std::string>& names) { return measure(trimmed, names, deadline); };
}

}  // namespace seamcheck::perf
