#include "reference/placement.hpp"

#include <algorithm>
#include <numeric>

namespace seamcheck::reference {
namespace {

// The cp rank of position p in a sequence of `padded` rows, at `index` on the token axis.
int64_t cp_rank_of(const Sharding& sharding, int64_t p, int64_t padded, int64_t index,
                   int64_t axis_length) {
  const int64_t cp = sharding.cp;
  if (sharding.partition == Partition::contiguous) return index * cp / axis_length;
  if (sharding.partition == Partition::striped) return p % cp;
  const int64_t chunk = p * 2 * cp / padded;
  return chunk < cp ? chunk : 2 * cp - 1 - chunk;
}

// The rank of each index of the token axis, on which `spans` lie end to end.
std::vector<int> ranks_along_axis(const std::vector<int64_t>& spans, const Sharding& sharding) {
  const int64_t axis_length = std::accumulate(spans.begin(), spans.end(), int64_t{0});
  std::vector<std::vector<int64_t>> held(sharding.cp);
  int64_t index = 0;
  for (const int64_t padded : spans) {
    for (int64_t p = 0; p < padded; ++p, ++index) {
      held[cp_rank_of(sharding, p, padded, index, axis_length)].push_back(index);
    }
  }
  std::vector<int> ranks(axis_length);
  for (int cp_rank = 0; cp_rank < sharding.cp; ++cp_rank) {
    const std::size_t count = held[cp_rank].size();
    for (std::size_t i = 0; i < count; ++i) {
      ranks[held[cp_rank][i]] = cp_rank * sharding.sp + static_cast<int>(i * sharding.sp / count);
    }
  }
  return ranks;
}

Shape with_trailing_axes(Shape leading, const Tensor& source, std::size_t source_leading) {
  leading.insert(leading.end(), source.shape().begin() + source_leading, source.shape().end());
  return leading;
}

bool is_identity(const std::vector<int64_t>& rows, std::size_t count) {
  int64_t next = 0;
  return rows.size() == count &&
         std::all_of(rows.begin(), rows.end(), [&](int64_t row) { return row == next++; });
}

// Row i of `part` is row rows[i] of `whole`, or of nothing if that is negative.
Tensor take_rows(const Tensor& whole, const std::vector<int64_t>& rows, Shape shape) {
  Tensor part(whole.dtype(), std::move(shape));
  const int64_t row_bytes = rows.empty() ? 0 : part.bytes() / static_cast<int64_t>(rows.size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (rows[i] < 0) continue;
    std::copy_n(whole.data() + rows[i] * row_bytes, row_bytes, part.data() + i * row_bytes);
  }
  return part;
}

void put_rows(const Tensor& part, const std::vector<int64_t>& rows, Tensor& whole) {
  const int64_t row_bytes = rows.empty() ? 0 : part.bytes() / static_cast<int64_t>(rows.size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (rows[i] < 0) continue;
    std::copy_n(part.data() + i * row_bytes, row_bytes, whole.data() + rows[i] * row_bytes);
  }
}

}  // namespace

Placement::Placement(const Layout& layout, const Sharding& sharding, bool packs_padding)
    : format_(layout.format),
      batch_(layout.batch()),
      origins_(layout.rows()),
      shard_rows_(sharding.ranks()) {
  const bool thd = format_ == Format::thd;
  std::vector<int64_t> lengths = layout.lengths;
  std::vector<int64_t> padded = layout.padded;
  lengths.push_back(0);
  padded.push_back(layout.tail);
  const std::vector<int> ranks =
      ranks_along_axis(thd ? padded : std::vector{layout.axis_length()}, sharding);

  int64_t start = 0;
  for (int64_t sequence = 0; sequence < static_cast<int64_t>(padded.size()); ++sequence) {
    const auto first_packed = static_cast<int64_t>(packed_rows_.size());
    const int64_t packed_count = packs_padding ? padded[sequence] : lengths[sequence];
    packed_rows_.resize(first_packed + packed_count, -1);
    for (int64_t p = 0; p < padded[sequence]; ++p) {
      const int64_t row = format_ == Format::sbhd ? p * batch_ + sequence : start + p;
      origins_[row] = {.sequence = sequence,
                       .position = p,
                       .real = p < lengths[sequence],
                       .packed = p < packed_count ? first_packed + p : -1,
                       .rank = ranks[thd ? row : p]};
      if (p < packed_count) packed_rows_[first_packed + p] = row;
    }
    start += padded[sequence];
  }
  for (std::size_t row = 0; row < origins_.size(); ++row) {
    std::vector<int64_t>& held = shard_rows_[origins_[row].rank];
    origins_[row].local_row = static_cast<int64_t>(held.size());
    held.push_back(static_cast<int64_t>(row));
  }
}

Placement::Placement(const Problem& problem, const TensorSpec& spec)
    : Placement(problem.layout_of(spec), problem.sharding, problem.signature().moves_rows) {}

Shape Placement::axes(int64_t rows) const {
  if (format_ == Format::thd) return {rows};
  return format_ == Format::bshd ? Shape{batch_, rows / batch_} : Shape{rows / batch_, batch_};
}

Shape Placement::whole_axes() const { return axes(static_cast<int64_t>(origins_.size())); }

Shape Placement::shard_axes(int rank) const {
  return axes(static_cast<int64_t>(shard_rows_[rank].size()));
}

Tensor Placement::pack(const Tensor& whole) const {
  Shape shape =
      with_trailing_axes({static_cast<int64_t>(packed_rows_.size())}, whole, whole_axes().size());
  if (is_identity(packed_rows_, origins_.size())) return whole.reshaped(std::move(shape));
  return take_rows(whole, packed_rows_, std::move(shape));
}

Tensor Placement::unpack(const Tensor& packed, double padding) const {
  Shape shape = with_trailing_axes(whole_axes(), packed, 1);
  if (is_identity(packed_rows_, origins_.size())) return packed.reshaped(std::move(shape));
  Tensor whole(packed.dtype(), std::move(shape));
  whole.fill(padding);
  put_rows(packed, packed_rows_, whole);
  return whole;
}

Tensor Placement::shard(const Tensor& whole, int rank) const {
  if (shard_rows_.size() == 1) return whole;
  return take_rows(whole, shard_rows_[rank],
                   with_trailing_axes(shard_axes(rank), whole, whole_axes().size()));
}

Tensor Placement::gather(const std::vector<Tensor>& shards) const {
  if (shard_rows_.size() == 1) return shards[0];
  Tensor whole(shards[0].dtype(), with_trailing_axes(whole_axes(), shards[0], whole_axes().size()));
  for (std::size_t rank = 0; rank < shard_rows_.size(); ++rank) {
    put_rows(shards[rank], shard_rows_[rank], whole);
  }
  return whole;
}

Shape packed_shape(const Problem& problem, const TensorSpec& spec) {
  if (!spec.has_tokens()) return problem.whole_shape(spec);
  const Layout& layout = problem.layout_of(spec);
  Shape shape = problem.row_shape(spec);
  shape.insert(shape.begin(), problem.signature().moves_rows ? layout.rows() : layout.tokens());
  return shape;
}

TensorMap pack(const Problem& problem, const TensorMap& whole) {
  const Signature& signature = problem.signature();
  const Placement queries(problem.layout, {}, signature.moves_rows);
  const Placement keys(problem.keys(), {}, signature.moves_rows);
  TensorMap packed = whole;
  for (auto& [name, tensor] : packed) {
    const TensorSpec* spec = signature.input(name);
    if (spec == nullptr) spec = signature.output(name);
    if (spec == nullptr || !spec->has_tokens()) continue;
    tensor = (spec->axis == Axis::key ? keys : queries).pack(tensor);
  }
  return packed;
}

}  // namespace seamcheck::reference
