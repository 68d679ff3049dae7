// A plug-in that passes x to the next rank's y, unless the roll's `shift` tells it to misbehave.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>

#include "core/executor.hpp"
#include "core/module.hpp"

namespace seamcheck::unruly {

// The last rank does it, where one rank is enough.
enum class Behaviour : int64_t {
  sound,
  crash,
  abort,
  exit,
  hang,
  freeze,
  throw_error,
  wrong_size,
  early_return,
  never_wait,
  deadlock,
  overrun,
  underrun,
  print,
  skip,
  refuse_alone,
  refuse_all,
  unsupported,
  unsupported_alone,
  crash_in_support,
  show_workspace,
};

inline constexpr int64_t kRows = 4;
inline constexpr int64_t kRankBytes = 1024;
inline constexpr int64_t kInputOffset = 256;
inline constexpr int64_t kOutputOffset = 512;

inline std::string plugin_path() { return own_file("libunruly_plugin.so").string(); }

inline Job make_job(Behaviour behaviour, int ranks) {
  Job job{.problem = {.op = "roll",
                      .dtype = DType::int32,
                      .layout = {.lengths = {kRows * ranks}, .padded = {kRows * ranks}},
                      .sharding = {.cp = ranks, .partition = Partition::contiguous},
                      .parameters = {{"shift", static_cast<int64_t>(behaviour)}}}};
  for (int64_t begin = 0; begin < ranks * kRankBytes; begin += kRankBytes) {
    job.ranks.push_back({begin,
                         begin + kRankBytes,
                         {{"x", DType::int32, {kRows, 1}, {1, 1}, begin + kInputOffset, false},
                          {"y", DType::int32, {kRows, 1}, {1, 1}, begin + kOutputOffset, true}}});
  }
  return job;
}

struct Trial {
  Outcome outcome;
  std::vector<int32_t> y;  // Of all ranks, in order.
};

// Over all ranks, x counts from 1.
inline Trial run_job(Executor& executor, const Job& job) {
  const auto rows = static_cast<int32_t>(job.ranks.size() * kRows);
  const std::span<std::byte> arena = executor.arena(job.ranks.size() * kRankBytes);
  std::memset(arena.data(), 0, arena.size());
  const auto element = [&](int64_t offset, int64_t row) -> int32_t& {
    return reinterpret_cast<int32_t*>(&arena[row / kRows * kRankBytes + offset])[row % kRows];
  };
  for (int32_t row = 0; row < rows; ++row) element(kInputOffset, row) = row + 1;
  Trial trial{executor.run(job)};
  for (int32_t row = 0; row < rows; ++row) trial.y.push_back(element(kOutputOffset, row));
  return trial;
}

inline std::vector<int32_t> passed_on(int ranks) {
  const auto rows = static_cast<int32_t>(ranks * kRows);
  std::vector<int32_t> y(rows);
  for (int32_t row = 0; row < rows; ++row) y[(row + kRows) % rows] = row + 1;
  return y;
}

}  // namespace seamcheck::unruly
