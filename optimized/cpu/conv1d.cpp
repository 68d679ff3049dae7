// The causal convolution, on tiles of rows and channels. A tile is loaded with its margins, from
// the piece, its halos or zeros, and the arithmetic then knows no edges.
#include "optimized/cpu/convert.hpp"
#include "optimized/cpu/entries.hpp"
#include "optimized/cpu/tasks.hpp"

namespace seamcheck::optimized::cpu {
namespace {

constexpr int64_t kChannelsPerTask = 128;

struct Sigmoid {
  Lanes value;
  Lanes complement;  // 1 - value, without the cancellation.
};

Sigmoid sigmoid(Lanes z) {
  const Lanes small = exponential(z < 0 ? z : -z);
  const Lanes high = 1 / (1 + small);
  const Lanes low = small * high;
  return {z < 0 ? low : high, z < 0 ? high : low};
}

// A tensor's pieces with the rows on either side of them.
struct Extended {
  View before, own, after;
};

// The filters of one group of channels.
class Filters {
 public:
  Filters(const ConvForward& args, int64_t group, Scratch& scratch)
      : args_(args),
        first_(group * kChannelsPerTask),
        channels_(std::min(kChannelsPerTask, args.x.dim - first_)),
        taps_(scratch.matrix(args.width + 1, channels_)) {
    clear(taps_);
    for (int64_t c = 0; c < channels_; ++c) {
      for (int64_t j = 0; j < args.width; ++j)
        taps_[j][c] = args.weight[(first_ + c) * args.width + j];
      if (args.bias != nullptr) taps_[args.width][c] = args.bias[first_ + c];
    }
  }

  int64_t first_channel() const { return first_; }
  int64_t channels() const { return channels_; }
  Lanes tap(int64_t j, int64_t channel) const { return lanes_at(taps_[j] + channel); }

  // Before the activation, from rows `row` .. `row + width - 1` of `x`.
  Lanes apply(const Matrix& x, int64_t row, int64_t channel) const {
    Lanes sum = tap(args_.width, channel);
    for (int64_t j = 0; j < args_.width; ++j)
      sum += tap(j, channel) * lanes_at(x[row + j] + channel);
    return sum;
  }

  void load(const Matrix& to, const Extended& from, int32_t entry, int64_t first_row) const {
    const Piece& piece = args_.pieces.host[entry];
    for (int64_t i = 0; i < to.rows; ++i) {
      const int64_t row = first_row + i;
      const int64_t position = piece.first_position + row;
      if (row >= 0 && row < piece.rows) {
        load_row(to[i], mine(row_at(from.own, piece, row, 0)));
        continue;
      }
      const View& halo = row < 0 ? from.before : from.after;
      if (position >= 0 && position < piece.length && halo.present()) {
        const int64_t token = row < 0 ? row + args_.width - 1 : row - piece.rows;
        load_row(to[i], mine(row_at(halo, entry, token, 0)));
      } else {
        clear(to.slice(i, 1));
      }
    }
  }

  void store(const View& to, const RowTile& tile, int64_t i, const float* from) const {
    store_row(mine(row_at(to, args_.pieces.host[tile.entry], tile.first_row + i, 0)), from);
  }

 private:
  Row mine(const Row& row) const { return row.part(first_, channels_); }

  const ConvForward& args_;
  int64_t first_;
  int64_t channels_;
  Matrix taps_;  // A row for each tap, and then the bias.
};

void forward_tile(const ConvForward& args, const RowTile& tile, int64_t group) {
  Scratch scratch;
  const Filters filters(args, group, scratch);
  const int64_t margin = args.width - 1;
  const Matrix x = scratch.matrix(tile.rows + margin, filters.channels());
  auto* y = scratch.array<float>(x.columns);
  filters.load(x, {.before = args.x_before, .own = args.x}, tile.entry, tile.first_row - margin);
  for (int64_t i = 0; i < tile.rows; ++i) {
    for (int64_t c = 0; c < x.columns; c += kLanes) {
      const Lanes z = filters.apply(x, i, c);
      put(y + c, args.silu ? z * sigmoid(z).value : z);
    }
    filters.store(args.y, tile, i, y);
  }
}

// Writes the tile's dx, and its share of each tap's and the bias's gradient to a row of `d_taps`.
void backward_tile(const ConvBackward& args, const Filters& filters, const RowTile& tile,
                   const Matrix& d_taps) {
  const ConvForward& forward = args.forward;
  const int64_t margin = forward.width - 1;
  Scratch scratch;
  // Only the activation's slope needs x after the tile.
  const Matrix x = scratch.matrix(tile.rows + (forward.silu ? 2 : 1) * margin, filters.channels());
  const Matrix dz = scratch.matrix(tile.rows + margin, x.columns);
  filters.load(x, {forward.x_before, forward.x, args.x_after}, tile.entry, tile.first_row - margin);
  filters.load(dz, {.own = args.dy, .after = args.dy_after}, tile.entry, tile.first_row);
  for (int64_t i = 0; forward.silu && i < dz.rows; ++i) {
    for (int64_t c = 0; c < x.columns; c += kLanes) {
      const Lanes z = filters.apply(x, i, c);
      const Sigmoid gate = sigmoid(z);
      put(dz[i] + c, lanes_at(dz[i] + c) * gate.value * (1 + z * gate.complement));
    }
  }
  auto* dx = scratch.array<float>(x.columns);
  clear(d_taps);
  for (int64_t i = 0; i < tile.rows; ++i) {
    for (int64_t c = 0; c < x.columns; c += kLanes) {
      const Lanes own = lanes_at(dz[i] + c);
      Lanes sum{};
      for (int64_t j = 0; j <= margin; ++j) {
        sum += filters.tap(j, c) * lanes_at(dz[i + margin - j] + c);
        put(d_taps[j] + c, lanes_at(d_taps[j] + c) + own * lanes_at(x[i + j] + c));
      }
      put(dx + c, sum);
    }
    add_scaled(d_taps[forward.width], 1, dz[i], x.columns);
    filters.store(args.dx, tile, i, dx);
  }
}

// One task goes through all rows of its channels, which fixes the order of the weights' sums.
void backward_channels(const ConvBackward& args, const std::vector<RowTile>& tiles, int64_t group) {
  const int64_t width = args.forward.width;
  Scratch scratch;
  const Filters filters(args.forward, group, scratch);
  const int64_t channels = filters.channels();
  const Matrix d_taps = scratch.matrix(width + 1, channels);
  std::vector<double> totals((width + 1) * channels);
  for (const RowTile& tile : tiles) {
    backward_tile(args, filters, tile, d_taps);
    for (int64_t j = 0; j <= width; ++j) {
      for (int64_t c = 0; c < channels; ++c) totals[j * channels + c] += d_taps[j][c];
    }
  }
  for (int64_t c = 0; c < channels; ++c) {
    const int64_t channel = filters.first_channel() + c;
    for (int64_t j = 0; j < width; ++j)
      args.dweight[channel * width + j] = totals[j * channels + c];
    if (args.dbias != nullptr) args.dbias[channel] = totals[width * channels + c];
  }
}

double work_of(const ConvForward& args) { return 2 * kElementWork * args.pieces.rows * args.x.dim; }

}  // namespace

void conv_forward(const ConvForward& args) {
  run_tiles(tiles_of(args.pieces), divide_up(args.x.dim, kChannelsPerTask), work_of(args),
            [&](const RowTile& tile, int64_t group) { forward_tile(args, tile, group); });
}

void conv_backward(const ConvBackward& args) {
  const std::vector<RowTile> tiles = tiles_of(args.forward.pieces);
  run_tasks(divide_up(args.forward.x.dim, kChannelsPerTask), 2 * work_of(args.forward),
            [&](int64_t group) { backward_channels(args, tiles, group); });
}

}  // namespace seamcheck::optimized::cpu
