// The state's columns never mix, and the whole state outgrows the first cache. So a strip of a few
// columns passes all the tokens before the next one starts.
#include "reference/gdn_sweep.hpp"

#include <algorithm>
#include <cstring>

namespace seamcheck::reference {
namespace {

// One row of a strip. Two vectors give the pipeline enough to do.
template <int kLanes>
struct alignas(64) StripRow {
  using Vector [[gnu::vector_size(kLanes * sizeof(double))]] = double;
  static constexpr int kWidth = 2 * kLanes;

  alignas(sizeof(Vector)) Vector low;
  Vector high;

  [[gnu::always_inline]] static StripRow read(const double* from, int64_t step, int64_t width) {
    double entries[kWidth] = {};
    for (int64_t j = 0; j < width; ++j) entries[j] = from[j * step];
    StripRow row;
    std::memcpy(&row, entries, sizeof row);
    return row;
  }
  [[gnu::always_inline]] void write(double* to, int64_t step, int64_t width) const {
    double entries[kWidth];
    std::memcpy(entries, this, sizeof entries);
    for (int64_t j = 0; j < width; ++j) to[j * step] = entries[j];
  }

  [[gnu::always_inline]] StripRow times(double x) const { return {x * low, x * high}; }
  [[gnu::always_inline]] void add(double x, const StripRow& row) {
    low += x * row.low, high += x * row.high;
  }
  [[gnu::always_inline]] void add_square(const StripRow& row) {
    low += row.low * row.low, high += row.high * row.high;
  }
};

template <int kLanes>
[[gnu::always_inline]] inline void by_strips(Strided<double> state,
                                             const std::vector<SweepToken>& tokens) {
  using Row = StripRow<kLanes>;
  std::vector<Row> s(state.rows);
  for (int64_t first = 0; first < state.columns; first += Row::kWidth) {
    const int64_t width = std::min<int64_t>(Row::kWidth, state.columns - first);
    Row along_k{};  // S^T k, found in the pass that the token before makes anyway.
    for (int64_t i = 0; i < state.rows; ++i) {
      s[i] = Row::read(&state(i, first), state.column_step, width);
      along_k.add(tokens.front().k[i], s[i]);
    }
    for (std::size_t t = 0; t < tokens.size(); ++t) {
      const SweepToken x = tokens[t];
      const double* next_k = tokens[std::min(t + 1, tokens.size() - 1)].k;
      const Row recalled = along_k.times(x.decay);
      Row r = Row::read(x.v + first, 1, width);
      r.add(-1, recalled);
      const Row written = r.times(x.beta);
      Row o{}, squares{};
      along_k = Row{};
      for (int64_t i = 0; i < state.rows; ++i) {
        Row row = s[i].times(x.decay);
        row.add(x.k[i], written);
        s[i].low = row.low, s[i].high = row.high;
        o.add(x.q[i], row);
        squares.add_square(row);
        along_k.add(next_k[i], row);
      }
      recalled.write(x.recalled + first, 1, width);
      o.write(x.o + first, 1, width);
      squares.write(x.squares + first, 1, width);
    }
    for (int64_t i = 0; i < state.rows; ++i) s[i].write(&state(i, first), state.column_step, width);
  }
}

#ifdef __x86_64__
[[gnu::target("avx512f")]] void with_avx512(Strided<double> state,
                                            const std::vector<SweepToken>& tokens) {
  by_strips<8>(state, tokens);
}
#endif

}  // namespace

void sweep(Strided<double> state, const std::vector<SweepToken>& tokens,
           [[maybe_unused]] int lanes) {
  if (tokens.empty()) return;
#ifdef __x86_64__
  if (lanes == 8) return with_avx512(state, tokens);
#endif
  by_strips<4>(state, tokens);
}

}  // namespace seamcheck::reference
