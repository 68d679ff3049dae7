// The iterators of sparse attention, over the lists of links.cuh. A step gathers rows from anywhere
// in the sequence, and a bit for each member of the block's group says who sees them.
#pragma once

#include "optimized/cuda/attention/rows.cuh"
#include "optimized/cuda/qsa/links.cuh"

namespace seamcheck::optimized::cuda {

// Deals a list out to the columns of successive steps, `width` columns for each link. The last
// threads take a column each, and read their links a step early so that they never wait for them.
template <int kColumns, int kThreads>
class LinkReader {
 public:
  __device__ __forceinline__ void open(const Links& links, int32_t group, int32_t width) {
    const LinkList list = links.lists[group];
    links_ = links.links + list.first;
    columns_ = list.count * width;
    if (own_column() < kColumns) fetch(0, width);
  }

  __device__ __forceinline__ int32_t steps() const { return ceil_div(columns_, kColumns); }

  // Calls use(place in a buffer of two steps, link, which of the link's columns). Steps come in
  // order. Past the list's end, links have no members.
  template <class Use>
  __device__ __forceinline__ void read(int32_t step, int32_t width, Use use) {
    if (own_column() >= kColumns) return;
    use(step % 2 * kColumns + own_column(), next_, static_cast<int32_t>(column(step) % width));
    fetch(step + 1, width);
  }

 private:
  __device__ __forceinline__ static uint32_t own_column() { return kThreads - 1 - threadIdx.x; }
  __device__ __forceinline__ static uint32_t column(int32_t step) {
    return step * kColumns + own_column();
  }
  __device__ __forceinline__ void fetch(int32_t step, int32_t width) {
    next_ = column(step) < columns_ ? links_[column(step) / width] : Link{0, 0};
  }

  const Link* links_ = nullptr;
  uint32_t columns_ = 0;
  Link next_{0, 0};
};

// Which group, key head and tile of the group a block has, from its number.
struct GroupTile {
  int32_t group = 0;
  int32_t key_head = 0;
  int32_t tile = 0;

  __device__ __forceinline__ GroupTile(const Links& links, uint32_t block)
      : group(block / links.tiles_per_group / links.key_heads),
        key_head(block / links.tiles_per_group % links.key_heads),
        tile(block % links.tiles_per_group) {}
};

// Copies the keys or the values of one step after another.
template <class T, int kKeys>
struct KeyGatherer {
  Rows<T> sequence;
  const int32_t* positions;  // Of two steps; -1 for no key.
  int stage = 0;

  template <int kDim>
  __device__ __forceinline__ void load_next_async(Tile<T, kDim> tile) {
    gather_tile_async<kKeys, kQueryThreads>(tile, sequence.columns, threadIdx.x, [&](int row) {
      const int32_t position = positions[stage + row];
      return position >= 0 ? sequence.first + position * sequence.stride : nullptr;
    });
    stage ^= kKeys;
  }
};

// A block owns the heads of a few neighbouring queries, and gathers the union of their keys.
template <int kTileKeys>
class SparseKeyIterator {
 public:
  using Plan = Links;
  static constexpr int kQueries = kSparseQueryRows;
  static constexpr int kKeys = kTileKeys;
  static constexpr int kSharedBytes = 2 * kKeys * (sizeof(int32_t) + sizeof(uint32_t));

  static int64_t blocks(const Plan& plan) {
    return int64_t{tile_count(plan.queries, plan.members)} * plan.key_heads * plan.tiles_per_group;
  }

  __device__ __forceinline__ SparseKeyIterator(const Plan& plan, SharedArena& arena)
      : plan_(plan),
        own_(plan, gridDim.x - 1 - blockIdx.x),
        place_(find_tile(plan.queries, plan.members, own_.group)),
        positions_(arena.take<int32_t>(2 * kKeys)),
        watchers_(arena.take<uint32_t>(2 * kKeys)) {
    if (idle()) return;
    reader_.open(plan, own_.group, plan.block_size);
    first_position_ = queries().position(place_.row);
    member_ = member_of(warp_index() * 16 + Accumulator::row(0));
    later_member_ = member_of(warp_index() * 16 + Accumulator::row(2));
  }

  __device__ __forceinline__ const Piece& queries() const {
    return plan_.queries.device[place_.entry];
  }
  __device__ __forceinline__ bool idle() const { return place_.row >= queries().rows; }
  __device__ __forceinline__ int32_t steps() const { return reader_.steps(); }
  __device__ __forceinline__ QueryRow query(int row) const {
    const int32_t index = own_.tile * kQueries + row;
    const int32_t member = index / plan_.group_size;
    if (member >= plan_.members || place_.row + member >= queries().rows) return {};
    return {place_.row + member, own_.key_head * plan_.group_size + index % plan_.group_size};
  }

  __device__ __forceinline__ void prepare(int32_t step) {
    reader_.read(step, plan_.block_size, [&](int column, Link link, int32_t within) {
      const int32_t position = link.item * plan_.block_size + within;
      if (position > first_position_) {
        const int32_t too_early = queries().rows_before(position) - place_.row;
        link.members &= too_early < Link::kMaxMembers ? ~0U << too_early : 0;
      }
      positions_[column] = link.members != 0 ? position : -1;
      watchers_[column] = link.members;
    });
  }

  template <class T, int kDim>
  __device__ __forceinline__ KeyGatherer<T, kKeys> loader(const View& view) const {
    const Piece& keys = plan_.keys.device[place_.entry];
    return {{row_of<T>(view, keys, 0, own_.key_head), view.token_stride, keys.rows, view.dim},
            positions_};
  }

  template <int kN>
  __device__ __forceinline__ void hide(Accumulator (&scores)[1][kN], int32_t step, int,
                                       float value) const {
    for_each_half(scores, [&](int, int column, float(&half)[4]) {
      const auto watchers = *reinterpret_cast<const uint2*>(watchers_ + step % 2 * kKeys + column);
      if ((watchers.x & member_) == 0) half[0] = value;
      if ((watchers.y & member_) == 0) half[1] = value;
      if ((watchers.x & later_member_) == 0) half[2] = value;
      if ((watchers.y & later_member_) == 0) half[3] = value;
    });
  }

 private:
  __device__ __forceinline__ uint32_t member_of(int row) const {
    const QueryRow own = query(row);
    return own.present() ? 1U << (own.row - place_.row) : 0;
  }

  const Plan& plan_;
  GroupTile own_;
  TablePlace place_;
  int32_t* positions_;  // Of the keys of two steps.
  uint32_t* watchers_;  // Who sees each of them.
  LinkReader<kKeys, kQueryThreads> reader_;
  int32_t first_position_ = 0;
  uint32_t member_ = 0;  // The bits of this lane's two rows.
  uint32_t later_member_ = 0;
};

struct SparseKeyIterators {
  template <int kDim, bool>
  using Forward = SparseKeyIterator<64>;
  template <int kDim, bool>
  using Backward = SparseKeyIterator<kDim == 256 ? 32 : 64>;
};

// A block owns the keys of a few neighbouring blocks, and gathers the queries that see any.
template <int kDim, bool>
class SparseQueryIterator {
  // What a query sees of the block's keys.
  struct alignas(8) Sight {
    uint32_t members;
    int32_t last_key;
  };

 public:
  using Plan = Links;
  static constexpr int kQueries = KeyShape<kDim>::kQueries;
  static constexpr int kSharedBytes =
      2 * kQueries * (sizeof(QueryRow) + sizeof(Sight)) + kOwnKeys * sizeof(uint32_t);

  static int64_t blocks(const Plan& plan) {
    return int64_t{tile_count(plan.keys, plan.members * plan.block_size)} * plan.key_heads *
           plan.tiles_per_group;
  }

  __device__ __forceinline__ SparseQueryIterator(const Plan& plan, SharedArena& arena)
      : plan_(plan),
        own_(plan, blockIdx.x),
        place_(find_tile(plan.keys, plan.members * plan.block_size, own_.group)),
        rows_(arena.take<QueryRow>(2 * kQueries)),
        sights_(arena.take<Sight>(2 * kQueries)),
        key_members_(arena.take<uint32_t>(kOwnKeys)) {
    place_.row += own_.tile * kOwnKeys;
    if (idle()) return;
    reader_.open(plan, own_.group, plan.group_size);
    batch_ = queries().batch;
    first_token_ = queries().first_row;
    query_offset_ = queries().offset;
    if (threadIdx.x < kOwnKeys) {
      key_members_[threadIdx.x] = 1U << (threadIdx.x / plan.block_size % Link::kMaxMembers);
    }
  }

  __device__ __forceinline__ TokenSpan keys() const {
    const Piece& own = plan_.keys.device[place_.entry];
    const int32_t left_in_group = plan_.members * plan_.block_size - own_.tile * kOwnKeys;
    return {own.batch, own.first_row + place_.row, min(own.rows - place_.row, left_in_group),
            own_.key_head};
  }
  __device__ __forceinline__ bool idle() const { return keys().count <= 0; }
  __device__ __forceinline__ int32_t steps() const { return reader_.steps(); }
  __device__ __forceinline__ int32_t query_offset() const { return query_offset_; }
  __device__ __forceinline__ QueryRow query(int32_t step, int row) const {
    return rows_[step % 2 * kQueries + row];
  }

  __device__ __forceinline__ void prepare(int32_t step) {
    reader_.read(step, plan_.group_size, [&](int column, Link link, int32_t within) {
      rows_[column] = {link.members != 0 ? link.item : -1,
                       own_.key_head * plan_.group_size + within};
      sights_[column] = {link.members, queries().position(link.item) - place_.row};
    });
  }

  template <class T>
  __device__ __forceinline__ void load_async(Tile<T, kDim> tile, const View& view,
                                             int32_t step) const {
    gather_tile_async<kQueries, KeyShape<kDim>::kLoaders>(
        tile, view.dim, threadIdx.x, [&](int row) -> const T* {
          const QueryRow own = query(step, row);
          return own.present() ? view.at<T>(batch_, first_token_ + own.row, own.head) : nullptr;
        });
  }

  template <int kM, int kN>
  __device__ __forceinline__ void hide(Accumulator (&scores)[kM][kN], int32_t step, int first_row,
                                       float value) const {
    for_each_element(scores, [&](int m, int n, int i) {
      const int key = first_row + m * 16 + Accumulator::row(i);
      const Sight sight = sights_[step % 2 * kQueries + n * 16 + Accumulator::column(i)];
      const bool hidden = ((sight.members & key_members_[key]) == 0) | (key > sight.last_key);
      scores[m][n][i] = hidden ? value : scores[m][n][i];
    });
  }

 private:
  __device__ __forceinline__ const Piece& queries() const {
    return plan_.queries.device[place_.entry];
  }

  const Plan& plan_;
  GroupTile own_;
  TablePlace place_;
  QueryRow* rows_;  // Of two steps, as are the sights.
  Sight* sights_;
  uint32_t* key_members_;  // The bit of each key's block.
  LinkReader<kQueries, KeyShape<kDim>::kThreads> reader_;
  int32_t batch_ = 0;  // Of the queries, as are the next two.
  int32_t first_token_ = 0;
  int32_t query_offset_ = 0;
};

}  // namespace seamcheck::optimized::cuda
