// Work is cut into tasks by its shape alone, and no two tasks write one element. So results do not
// depend on the number of threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "optimized/piece.hpp"

namespace seamcheck::optimized::cpu {

inline constexpr int32_t kTile = 64;

// Runs task(0) .. task(count - 1), on the calling thread's OpenMP team if `work`, a rough count of
// multiply-adds, repays waking it. Rethrows a task's exception.
void run_tasks(int64_t count, double work, const std::function<void(int64_t)>& task);

// What converting or copying an element costs, in multiply-adds.
inline constexpr double kElementWork = 16;

// Neighbouring rows of one entry of a table.
struct RowTile {
  int32_t entry = 0;
  int32_t first_row = 0;
  int32_t rows = 0;
};

inline void append_tiles(std::vector<RowTile>& tiles, int32_t entry, int32_t rows, int32_t size) {
  for (int32_t row = 0; row < rows; row += size) {
    tiles.push_back({entry, row, std::min(size, rows - row)});
  }
}

template <class Entry>
std::vector<RowTile> tiles_of(const Table<Entry>& table, int32_t size = kTile) {
  std::vector<RowTile> tiles;
  tiles.reserve(table.count + table.rows / size);
  for (int32_t i = 0; i < table.count; ++i) append_tiles(tiles, i, table.host[i].rows, size);
  return tiles;
}

// One task for each tile and each of `parts` heads or groups of channels.
template <class Task>
void run_tiles(const std::vector<RowTile>& tiles, int64_t parts, double work, const Task& task) {
  const auto count = static_cast<int64_t>(tiles.size());
  run_tasks(count * parts, work, [&](int64_t index) { task(tiles[index % count], index / count); });
}

}  // namespace seamcheck::optimized::cpu
