#include "harness/cli/progress_bar.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include "harness/judge/stopwatch.hpp"

namespace seamcheck::cli {

Progress progress_bar() {
  if (::isatty(STDERR_FILENO) == 0) return {};
  return [failures = 0, since_drawn = judge::Stopwatch()](const Verdict& verdict, std::size_t done,
                                                          std::size_t total) mutable {
    constexpr std::size_t kWidth = 24;
    failures += verdict.failed() ? 1 : 0;
    if (done == total) return fmt::print(stderr, "\r\033[K");
    if (since_drawn.seconds() < 0.1) return;
    since_drawn = {};
    fmt::print(stderr, "\r\033[K[{:<{}}] {}/{}  {}  {} failed\r",
               std::string(kWidth * done / total, '#'), kWidth, done, total, verdict.op, failures);
  };
}

}  // namespace seamcheck::cli
