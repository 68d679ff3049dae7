#include "optimized/parallel/rank.hpp"

#include <algorithm>

namespace seamcheck::optimized::parallel {

uint64_t bits_of(DType dtype, double value) {
  uint64_t bits = 0;
  store(dtype, &bits, value);
  return bits;
}

RowRuns all_rows(const View& view, int32_t from_row) {
  RowRuns runs;
  for (int32_t batch = 0; batch < view.batch; ++batch) {
    runs.add({.from_batch = batch, .from_row = from_row, .to_batch = batch, .rows = view.tokens});
  }
  return runs;
}

const void* Rank::constants(std::span<const std::byte> kept) {
  constexpr std::size_t kAlignment = 32;
  const std::size_t start = once([&] {
    std::vector<std::byte>& all = setup_.tables;
    all.resize((all.size() + kAlignment - 1) / kAlignment * kAlignment);
    all.insert(all.end(), kept.begin(), kept.end());
    return all.size() - kept.size();
  });
  return context_.sizing() ? context_.take<std::byte>(0)
                           : static_cast<const std::byte*>(run_.tables) + start;
}

Table<Piece> Rank::table(const Pieces& kept) {
  const int32_t longest =
      once([&] { return kept.empty() ? 0 : std::ranges::max(kept, {}, &Piece::rows).rows; });
  return {kept.data(), static_cast<const Piece*>(constants(std::as_bytes(std::span(kept)))),
          static_cast<int32_t>(kept.size()), rows_of(kept), longest};
}

Table<RowRun> Rank::table(const RowRuns& kept) {
  const std::span runs(kept.runs());
  return {runs.data(), static_cast<const RowRun*>(constants(std::as_bytes(runs))),
          static_cast<int32_t>(runs.size()), kept.rows()};
}

ReadOffsets Rank::offsets(std::size_t layout) const {
  ReadOffsets arguments = setup_.bounds[layout];
  arguments.offsets = layout == 0 ? run_.offsets : run_.key_offsets;
  return arguments;
}

Table<Piece> Rank::read_pieces(ReadOffsets arguments) {
  arguments.pieces = context_.take<Piece>(arguments.sequences);
  launch(&Kernels::read_offsets, arguments);
  const bool is_readable = setup_.kernels.on_host && !context_.sizing();
  return {is_readable ? arguments.pieces : nullptr, arguments.pieces, arguments.sequences,
          arguments.most_rows, arguments.longest / std::max(arguments.block_size, 1)};
}

void Rank::read_layout(std::size_t layout, std::span<const ReadOffsets::Padded> outputs) {
  if (reads_offsets()) {
    ReadOffsets arguments = offsets(layout);
    for (const auto& output : outputs) arguments.padded[arguments.padded_count++] = output;
    pieces_[layout] = read_pieces(arguments);
    return;
  }
  const Shards& own = setup_.shards[layout];
  pieces_[layout] = table(once([&] { return own.pieces(number()); }));
  const Table<RowRun> fills = table(once([&] { return own.fills(number()); }));
  for (const auto& [view, bits] : outputs) move({.to = view, .runs = fills, .fill_bits = bits});
}

Table<Piece> Rank::blocks(int32_t block_size, int32_t most_rows) {
  if (!reads_offsets()) return table(once([&] { return shards().blocks(block_size); }));
  ReadOffsets arguments = offsets(0);
  arguments.block_size = block_size;
  arguments.most_rows = std::min(arguments.most_rows / block_size, most_rows);
  return read_pieces(arguments);
}

void Rank::roll(MoveRows arguments, int64_t shift, Extent extent) {
  ReadOffsets pack = offsets(0);
  const int32_t count = (pack.sequences + 1) * ReadOffsets::kRunsPerSequence;
  pack.runs = context_.take<RowRun>(count);
  pack.shift = static_cast<int32_t>(shift);
  pack.shift_padding = extent == Extent::padded;
  launch(&Kernels::read_offsets, pack);
  arguments.runs = {setup_.kernels.on_host ? pack.runs : nullptr, pack.runs, count,
                    arguments.to.batch * arguments.to.tokens};
  move(arguments);
}

View Rank::scratch(View like) const {
  like.data = context_.take<std::byte>(static_cast<int64_t>(bytes_of(like)));
  return densely(like);
}

View Rank::scratch(View like, DType dtype) const {
  like.dtype = dtype;
  return scratch(like);
}

View Rank::scratch(View like, int32_t batch, int32_t tokens) const {
  like.batch = batch;
  like.tokens = tokens;
  return scratch(like);
}

void Rank::move(const MoveRows& arguments) const {
  if (arguments.runs.rows > 0) launch(&Kernels::move_rows, arguments);
}

void Rank::copy(const View& from, const View& to, bool add) {
  const RowRuns& runs = once([&] { return all_rows(to); });
  move({.from = from, .to = to, .runs = table(runs), .add = add});
}

void Rank::fill(const View& view, uint64_t bits) {
  const RowRuns& runs = once([&] { return all_rows(view, RowRun::kFill); });
  move({.to = view, .runs = table(runs), .fill_bits = bits});
}

void Rank::start(std::span<const Transfer> sends, std::span<const Transfer> receives) const {
  if (!context_.sizing() && ranks() > 1) {
    run_.communicator->start(sends, receives, context_.stream());
  }
}

void Rank::wait() const {
  if (!context_.sizing() && ranks() > 1) run_.communicator->wait(context_.stream());
}

}  // namespace seamcheck::optimized::parallel
