// Dense attention: each query sees one range of a piece's keys.
#include <cmath>

#include "optimized/cpu/attend.hpp"
#include "optimized/cpu/convert.hpp"
#include "optimized/cpu/entries.hpp"

namespace seamcheck::optimized::cpu {
namespace {

class Band final : public KeyPattern {
 public:
  template <class Arguments>
  explicit Band(const Arguments& args)
      : queries_(args.queries), keys_(args.keys), mask_(args.mask), key_range_(args.key_range) {}

  void for_each_tile(const RowTile& queries, const Visit& visit) const override {
    std::array<RowRange, kTile> ranges;
    int32_t begin = INT32_MAX;
    int32_t end = 0;
    for (int32_t i = 0; i < queries.rows; ++i) {
      ranges[i] = keys_of(queries.entry, queries.first_row + i);
      if (ranges[i].begin == ranges[i].end) continue;
      begin = std::min(begin, ranges[i].begin);
      end = std::max(end, ranges[i].end);
    }
    KeyTile tile;
    for (int32_t first = begin; first < end; first += kTile) {
      tile.take_neighbours(first, end);
      for (int32_t i = 0; i < queries.rows; ++i) {
        tile.visible[i] = low_bits(ranges[i].end - first) & ~low_bits(ranges[i].begin - first);
      }
      visit(tile);
    }
  }

 private:
  RowRange keys_of(int32_t entry, int32_t row) const {
    const Piece& queries = queries_.host[entry];
    const RowRange seen = mask_.keys_of(queries, row, keys_.host[entry]);
    if (!key_range_.present()) return seen;
    const auto* range = key_range_.at<const int32_t>(queries.batch, queries.first_row + row, 0);
    return keys_within(seen, keys_.host[entry], range[0], range[1]);
  }

  Table<Piece> queries_, keys_;
  Mask mask_;
  View key_range_;
};

}  // namespace

void attention_forward(const AttentionForward& args) { attend(args, Band(args)); }

void attention_backward(const AttentionBackward& args, Context& context) {
  attend_backward(args, Band(args), context);
}

void sink_gradient(const SinkGradient& args) {
  const double work = 2 * kElementWork * args.queries.rows * args.o.heads * args.o.dim;
  run_tasks(args.o.heads, work, [&](int64_t head) {
    Scratch scratch;
    auto* o = scratch.array<float>(args.o.dim);
    auto* d_o = scratch.array<float>(args.o.dim);
    const double sink = args.sinks[head];
    double total = 0;
    // A sink of -inf has no weight, also in a row whose lse is -inf.
    for (int32_t entry = 0; entry < args.queries.count && !(std::isinf(sink) && sink < 0);
         ++entry) {
      const Piece& piece = args.queries.host[entry];
      for (int32_t row = 0; row < piece.rows; ++row) {
        load_row(o, row_at(args.o, piece, row, head));
        load_row(d_o, row_at(args.d_o, piece, row, head));
        total -= std::exp(sink - scalar_at(args.lse, piece, row, head)) * dot(d_o, o, args.o.dim);
      }
    }
    args.dsinks[head] = static_cast<float>(total);
  });
}

}  // namespace seamcheck::optimized::cpu
