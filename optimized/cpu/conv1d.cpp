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
  View cache;  // Of the positions before 0.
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
    add_cache(to, from.cache, entry, piece.first_position + first_row + args_.width - 1);
  }

  // Adds element first + i of each channel's cache, where there is one, to row i.
  void add_cache(const Matrix& to, const View& cache, int32_t entry, int64_t first) const {
    const int64_t begin = std::max<int64_t>(first, 0);
    const int64_t end = std::min<int64_t>(first + to.rows, cache.dim);
    if (begin >= end) return;
    Scratch scratch;
    auto* values = scratch.array<float>(channels_ * cache.dim);
    load_row(values, mine(cache, entry));
    for (int64_t j = begin; j < end; ++j) {
      for (int64_t c = 0; c < channels_; ++c) to[j - first][c] += values[c * cache.dim + j];
    }
  }

  void store(const View& to, const RowTile& tile, int64_t i, const float* from) const {
    store_row(mine(row_at(to, args_.pieces.host[tile.entry], tile.first_row + i, 0)), from);
  }

  void store_cache(const View& cache, int32_t entry, const Matrix& from) const {
    Scratch scratch;
    auto* values = scratch.array<float>(channels_ * cache.dim);
    for (int64_t j = 0; j < cache.dim; ++j) {
      for (int64_t c = 0; c < channels_; ++c) values[c * cache.dim + j] = from[j][c];
    }
    store_row(mine(cache, entry), values);
  }

 private:
  Row mine(const Row& row) const { return row.part(first_, channels_); }
  Row mine(const View& cache, int32_t entry) const {
    return row_at(cache, 0, entry, first_).part(0, channels_ * cache.dim);
  }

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
  filters.load(x, {.before = args.x_before, .own = args.x, .cache = args.x0}, tile.entry,
               tile.first_row - margin);
  for (int64_t i = 0; i < tile.rows; ++i) {
    for (int64_t c = 0; c < x.columns; c += kLanes) {
      const Lanes z = filters.apply(x, i, c);
      put(y + c, args.silu ? z * sigmoid(z).value : z);
    }
    filters.store(args.y, tile, i, y);
  }
}

// Works out the tile's dx, and its share of each tap's and the bias's gradient in a row of
// `d_taps`.
void backward_tile(const ConvBackward& args, const Filters& filters, const RowTile& tile,
                   const Matrix& dx, const Matrix& d_taps) {
  const ConvForward& forward = args.forward;
  const int64_t margin = forward.width - 1;
  Scratch scratch;
  // Only the activation's slope needs x after the tile.
  const Matrix x = scratch.matrix(tile.rows + (forward.silu ? 2 : 1) * margin, filters.channels());
  const Matrix dz = scratch.matrix(tile.rows + margin, x.columns);
  filters.load(x, {forward.x_before, forward.x, args.x_after, forward.x0}, tile.entry,
               tile.first_row - margin);
  filters.load(dz, {.own = args.dy, .after = args.dy_after}, tile.entry, tile.first_row);
  for (int64_t i = 0; forward.silu && i < dz.rows; ++i) {
    for (int64_t c = 0; c < x.columns; c += kLanes) {
      const Lanes z = filters.apply(x, i, c);
      const Sigmoid gate = sigmoid(z);
      put(dz[i] + c, lanes_at(dz[i] + c) * gate.value * (1 + z * gate.complement));
    }
  }
  clear(d_taps);
  for (int64_t i = 0; i < tile.rows; ++i) {
    for (int64_t c = 0; c < x.columns; c += kLanes) {
      const Lanes own = lanes_at(dz[i] + c);
      Lanes sum{};
      for (int64_t j = 0; j <= margin; ++j) {
        sum += filters.tap(j, c) * lanes_at(dz[i + margin - j] + c);
        put(d_taps[j] + c, lanes_at(d_taps[j] + c) + own * lanes_at(x[i + j] + c));
      }
      put(dx[i] + c, sum);
    }
    add_scaled(d_taps[forward.width], 1, dz[i], x.columns);
  }
  const Piece& piece = forward.pieces.host[tile.entry];
  filters.add_cache(dx, args.dxt, tile.entry,
                    piece.first_position + tile.first_row - (piece.length - margin));
}

// One task goes through all rows of its channels, which fixes the order of the weights' sums.
void backward_channels(const ConvBackward& args, const std::vector<RowTile>& tiles, int64_t group) {
  const int64_t width = args.forward.width;
  Scratch scratch;
  const Filters filters(args.forward, group, scratch);
  const int64_t channels = filters.channels();
  const Matrix d_taps = scratch.matrix(width + 1, channels);
  const Matrix dx = scratch.matrix(kTile, channels);
  std::vector<double> totals((width + 1) * channels);
  for (const RowTile& tile : tiles) {
    backward_tile(args, filters, tile, dx.top(tile.rows), d_taps);
    for (int64_t i = 0; i < tile.rows; ++i) filters.store(args.dx, tile, i, dx[i]);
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

void conv_cache(const ConvCache& args) {
  const int64_t size = size_of(args.xt.dtype);
  const int64_t count = args.xt.dim;
  const double work = kElementWork * args.pieces.count * args.xt.heads * count;
  run_tasks(args.pieces.count, work, [&](int64_t entry) {
    const Piece& piece = args.pieces.host[entry];
    std::byte* to = row_at(args.xt, 0, entry, 0).data;
    std::memset(to, 0, args.xt.heads * count * size);
    for (int64_t j = 0; j < count; ++j) {
      const int64_t position = piece.length - count + j;
      if (position < 0 && !args.x0.present()) continue;
      const Row from = position < 0 ? row_at(args.x0, 0, entry, 0).part(position + count, 1)
                                    : row_at(args.x, piece, position - piece.first_position, 0);
      const int64_t step = position < 0 ? count : 1;
      for (int64_t c = 0; c < args.xt.heads; ++c)
        std::memcpy(to + (c * count + j) * size, from.data + c * step * size, size);
    }
  });
}

// The cache is one more tile, which lies before the piece's first row.
void conv_cache_gradient(const ConvCacheGradient& args) {
  const ConvBackward backward{.forward = args.forward, .dy = args.dy, .dxt = args.dxt};
  const int32_t margin = args.forward.width - 1;
  std::vector<RowTile> tiles;
  tiles.reserve(args.forward.pieces.count);
  for (int32_t entry = 0; entry < args.forward.pieces.count; ++entry)
    tiles.push_back({entry, -margin, margin});
  const double work = 4 * kElementWork * args.dx0.tokens * args.dx0.heads * margin;
  run_tiles(tiles, divide_up(args.dx0.heads, kChannelsPerTask), work,
            [&](const RowTile& tile, int64_t group) {
              Scratch scratch;
              const Filters filters(args.forward, group, scratch);
              const Matrix dx = scratch.matrix(margin, filters.channels());
              backward_tile(backward, filters, tile, dx, scratch.matrix(margin + 2, dx.columns));
              filters.store_cache(args.dx0, tile.entry, dx);
            });
}

}  // namespace seamcheck::optimized::cpu
