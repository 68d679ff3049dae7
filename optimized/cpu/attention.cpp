// Dense attention: each query sees one range of a piece's keys.
#include "optimized/cpu/attend.hpp"
#include "optimized/cpu/entries.hpp"

namespace seamcheck::optimized::cpu {
namespace {

class Band final : public KeyPattern {
 public:
  template <class Arguments>
  explicit Band(const Arguments& args)
      : queries_(args.queries), keys_(args.keys), mask_(args.mask) {}

  void for_each_tile(const RowTile& queries, const Visit& visit) const override {
    std::array<RowRange, kTile> ranges;
    for (int32_t i = 0; i < queries.rows; ++i) {
      ranges[i] = mask_.keys_of(queries_.host[queries.entry], queries.first_row + i,
                                keys_.host[queries.entry]);
    }
    const int32_t end = ranges[queries.rows - 1].end;
    KeyTile tile;
    for (int32_t first = ranges[0].begin; first < end; first += kTile) {
      tile.take_neighbours(first, end);
      for (int32_t i = 0; i < queries.rows; ++i) {
        tile.visible[i] = low_bits(ranges[i].end - first) & ~low_bits(ranges[i].begin - first);
      }
      visit(tile);
    }
  }

 private:
  Table<Piece> queries_, keys_;
  Mask mask_;
};

}  // namespace

void attention_forward(const AttentionForward& args) { attend(args, Band(args)); }

void attention_backward(const AttentionBackward& args, Context& context) {
  attend_backward(args, Band(args), context);
}

}  // namespace seamcheck::optimized::cpu
