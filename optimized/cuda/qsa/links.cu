// Builds the lists of links.cuh. Each comes from an unordered bag of (item, member) pairs, sorted
// without comparisons: a bitmap marks the items, and an item's place is the count of marks below
// it.
#include <algorithm>

#include "optimized/cuda/attention/rows.cuh"
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/common/scan.cuh"
#include "optimized/cuda/qsa/links.cuh"

namespace seamcheck::optimized::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kBitmapWords = 2048;
// The members of this many links at a time are found in shared memory, where atomics are cheap.
constexpr int kBatchLinks = 3072;

struct MergeMemory {
  uint32_t marks[kBitmapWords];
  int32_t places[kBitmapWords];  // Of each word's first mark.
  Link batch[kBatchLinks];
  int32_t scratch[kWarps];
};

__device__ __forceinline__ MergeMemory& merge_memory() {
  return *reinterpret_cast<MergeMemory*>(shared_memory());
}

// This thread's run of `count` things. An odd length avoids bank conflicts.
__device__ __forceinline__ RowRange own_share(int32_t count) {
  const int32_t length = ceil_div(count, kThreads) | 1;
  const int32_t begin = min(static_cast<int32_t>(threadIdx.x) * length, count);
  return {begin, min(begin + length, count)};
}

// Atomics on one cache line queue up, so each counter has a line to itself.
struct alignas(128) Counter {
  unsigned long long value;

  // Returns the earlier value.
  __device__ __forceinline__ int64_t add(unsigned long long count) {
    return atomicAdd(&value, count);
  }
};

struct Pair {
  int32_t item;
  int32_t member;
};

// Finds the distinct items below `limit`, and gives them in order to emit(links, count), a batch at
// a time. The whole block calls both; for_each_pair(visit) gives this thread's share of the bag.
template <class ForEachPair, class Emit>
__device__ __forceinline__ void merge_pairs(int32_t limit, ForEachPair for_each_pair, Emit emit) {
  MergeMemory& memory = merge_memory();
  for (int32_t first = 0, items = 0; first < limit; first += items) {
    items = min(limit - first, kBitmapWords * 32);
    const auto for_each_in_window = [&](auto visit) {
      for_each_pair([&](Pair pair) {
        const uint32_t index = pair.item - first;
        if (index < items) visit(index / 32, 1U << index % 32, pair);
      });
    };
    const int words = ceil_div(items, 32);
    for (int word = threadIdx.x; word < words; word += kThreads) memory.marks[word] = 0;
    __syncthreads();
    for_each_in_window([&](int word, uint32_t bit, Pair) { atomicOr(memory.marks + word, bit); });
    __syncthreads();

    const RowRange share = own_share(words);
    int32_t marked = 0;
    for (int word = share.begin; word < share.end; ++word) marked += __popc(memory.marks[word]);
    const BlockSum sum = sum_over_block<kThreads>(marked, memory.scratch);
    if (sum.total == 0) continue;
    for (int word = share.begin, place = sum.before; word < share.end; ++word) {
      memory.places[word] = place;
      place += __popc(memory.marks[word]);
    }
    for (int32_t done = 0; done < sum.total; done += kBatchLinks) {
      const int32_t count = min(sum.total - done, kBatchLinks);
      for (int32_t i = threadIdx.x; i < count; i += kThreads) memory.batch[i].members = 0;
      __syncthreads();
      for_each_in_window([&](int word, uint32_t bit, Pair pair) {
        const uint32_t i = memory.places[word] + __popc(memory.marks[word] & (bit - 1)) - done;
        if (i < kBatchLinks && atomicOr(&memory.batch[i].members, 1U << pair.member) == 0) {
          memory.batch[i].item = pair.item;
        }
      });
      __syncthreads();
      emit(memory.batch, count);
      __syncthreads();
    }
  }
}

// Writes one list, and returns its length.
template <class ForEachPair>
__device__ __forceinline__ int32_t write_list(Link* to, int32_t limit, ForEachPair for_each_pair) {
  int32_t written = 0;
  merge_pairs(limit, for_each_pair, [&](const Link* batch, int32_t count) {
    for (int32_t i = threadIdx.x; i < count; i += kThreads) to[written + i] = batch[i];
    written += count;
  });
  return written;
}

// The lanes of a warp share out the blocks that a query sees.
template <class Visit>
__device__ __forceinline__ void for_each_block(const View& blocks, int32_t block_size,
                                               const Piece& piece, int32_t row, Visit visit) {
  constexpr int kLoads = 8;  // In flight at once.
  const int32_t tokens = piece.position(row) + 1;
  const uint32_t candidates = tokens / block_size;
  const int32_t* ids = row_of<int32_t>(blocks, piece, row, 0) + lane_index();
  for (int32_t left = blocks.dim - lane_index(); left > 0; left -= kLoads * kWarpSize) {
    uint32_t loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) loaded[i] = i * kWarpSize < left ? ids[i * kWarpSize] : -1;
    ids += kLoads * kWarpSize;
#pragma unroll
    for (const uint32_t id : loaded) {
      if (id < candidates) visit(static_cast<int32_t>(id));
    }
  }
  if (lane_index() == 0 && tokens % block_size != 0) visit(static_cast<int32_t>(candidates));
}

// Where the lists of tiles come from, and where they go.
struct Selection {
  Tiling tiling;
  View blocks;
  int32_t block_size;
  int64_t links_per_query;
  Link* links;

  // A query that spans two tiles needs room in both lists.
  SEAMCHECK_HOST_DEVICE int64_t first_link(int64_t query, int32_t tile) const {
    return (query + (tiling.tile_rows % tiling.query_rows != 0 ? tile : 0)) * links_per_query;
  }
};

// The bag of this thread block's tile.
struct QueryBag {
  const Selection& selection;
  TileQueries queries;

  __device__ __forceinline__ explicit QueryBag(const Selection& from)
      : selection(from), queries(from.tiling.find(from.tiling.entry_of(blockIdx.x), blockIdx.x)) {}

  __device__ __forceinline__ int32_t limit() const {
    return queries.piece.position(queries.first + queries.count - 1) / selection.block_size + 1;
  }
  __device__ __forceinline__ int64_t first_link() const {
    return selection.first_link(queries.piece.offset + queries.first, blockIdx.x);
  }
  template <class Visit>
  __device__ __forceinline__ void operator()(Visit visit) const {
    for (int32_t member = warp_index(); member < queries.count; member += kWarps) {
      for_each_block(selection.blocks, selection.block_size, queries.piece, queries.first + member,
                     [&](int32_t id) {
                       visit(Pair{id, member});
                     });
    }
  }
};

__global__ void __launch_bounds__(kThreads)
    merge_tiles(const __grid_constant__ Selection selection, LinkList* lists) {
  const QueryBag bag(selection);
  if (bag.queries.count <= 0) return;
  const int32_t count = write_list(selection.links + bag.first_link(), bag.limit(), bag);
  if (threadIdx.x == 0) lists[blockIdx.x] = {bag.first_link(), count};
}

__global__ void __launch_bounds__(kThreads)
    merge_halves(const __grid_constant__ Selection selection, SplitList* lists) {
  const QueryBag bag(selection);
  if (bag.queries.count <= 0) return;
  const int32_t rows = bag.queries.rows_before + selection.tiling.tile_rows / 2;
  const int32_t in_first = min(ceil_div(rows, selection.tiling.query_rows), bag.queries.count);
  const uint32_t halves[2] = {(1U << in_first) - 1, ~0U << rows / selection.tiling.query_rows};
  Link* const common = selection.links + bag.first_link();
  // The first half has no more links than this, and the second's own fit in the rest.
  const auto middle =
      static_cast<int32_t>(min(in_first * selection.links_per_query, int64_t{bag.limit()}));
  int32_t both = 0;
  int32_t own[2] = {};
  merge_pairs(bag.limit(), bag, [&](const Link* batch, int32_t count) {
    // One sum counts the links of either half alone, in 16 bits each.
    constexpr int32_t kSecond = 1 << 16;
    static_assert(kBatchLinks < kSecond / 2);
    const auto alone = [&](Link link) {
      if ((link.members & halves[1]) == 0) return 1;
      return (link.members & halves[0]) == 0 ? kSecond : 0;
    };
    const RowRange share = own_share(count);
    int32_t found = 0;
    for (int32_t i = share.begin; i < share.end; ++i) found += alone(batch[i]);
    const BlockSum sum = sum_over_block<kThreads>(found, merge_memory().scratch);
    int32_t before = sum.before;
    for (int32_t i = share.begin; i < share.end; ++i) {
      const int32_t kind = alone(batch[i]);
      const int32_t first = before % kSecond;
      const int32_t second = before / kSecond;
      const int32_t own_place = kind == 1 ? ~(own[0] + first) : own[1] + second;
      common[kind == 0 ? both + i - first - second : middle + own_place] = batch[i];
      before += kind;
    }
    own[0] += sum.total % kSecond;
    own[1] += sum.total / kSecond;
    both += count - sum.total % kSecond - sum.total / kSecond;
  });
  if (threadIdx.x == 0) {
    lists[blockIdx.x] = {common, middle, both, {both + own[0], both + own[1]}};
  }
}

// Each group of blocks collects its pairs in a bag. `ends` first counts them; once there are
// `pairs`, it holds where each bag is filled to.
__global__ void __launch_bounds__(kThreads)
    fill_bags(const Links links, const View blocks, Counter* ends, Pair* pairs) {
  const int64_t row = int64_t{blockIdx.x} * kWarps + warp_index();
  if (row >= held_rows(links.queries)) return;
  const TablePlace place = find_row(links.queries, row);
  Counter* own_ends = ends + first_tile(links.keys.device[place.entry], place.entry,
                                        links.members * links.block_size);
  const Piece piece = links.queries.device[place.entry];
  for_each_block(blocks, links.block_size, piece, place.row, [&](int32_t id) {
    Counter* end = own_ends + id / links.members;
    if (pairs == nullptr) {
      end->add(1);
    } else {
      pairs[end->add(1)] = {place.row, id % links.members};
    }
  });
}

// The order of the bags in memory changes no result. ends[groups] counts the space handed out.
__global__ void __launch_bounds__(kThreads)
    place_bags(LinkList* lists, Counter* ends, int32_t groups) {
  const int64_t group = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (group >= groups) return;
  lists[group].first = ends[groups].add(ends[group].value);
  ends[group].value = lists[group].first;
}

__global__ void __launch_bounds__(kThreads)
    merge_bags(const Links links, const Counter* ends, const Pair* pairs) {
  const TablePlace place = find_tile(links.keys, links.members * links.block_size, blockIdx.x);
  LinkList& list = links.lists[blockIdx.x];
  const int64_t first = list.first;
  const int64_t end = ends[blockIdx.x].value;
  const int32_t limit = first == end ? 0 : links.queries.device[place.entry].rows;
  const int32_t count = write_list(links.links + first, limit, [&](auto visit) {
#pragma unroll 4
    for (int64_t i = first + threadIdx.x; i < end; i += kThreads) visit(pairs[i]);
  });
  if (threadIdx.x == 0) list.count = count;
}

Links describe(const SparseAttentionForward& arguments) {
  // All block sizes past the longest sequence act alike; the least keeps indices small.
  const int32_t block_size = std::min(arguments.block_size, arguments.keys.most_rows() + 1);
  return {arguments.queries, arguments.keys, arguments.k.heads,
          arguments.q.heads / arguments.k.heads, block_size};
}

// Groups fill a tile of `tile_rows` with members of `member_rows` each.
void size_groups(Links& links, int32_t tile_rows, int32_t member_rows) {
  links.members = std::clamp(tile_rows / member_rows, 1, Link::kMaxMembers);
  links.tiles_per_group = ceil_div(member_rows, tile_rows);
}

template <class List>
TileLists<List> link_tiles(void (*kernel)(Selection, List*),
                           const SparseAttentionForward& arguments, const Tiling& tiling,
                           Context& context) {
  const int32_t block_size = describe(arguments).block_size;
  Selection selection{tiling, arguments.blocks, block_size,
                      std::min(arguments.blocks.dim, arguments.keys.most_rows() / block_size) + 1};
  List* lists = context.take<List>(tiling.count());
  selection.links = context.take<Link>(selection.first_link(tiling.queries.rows, tiling.count()));
  launch(kernel, {tiling.count(), kThreads, sizeof(MergeMemory)}, context, selection, lists);
  return {tiling, arguments.keys, arguments.k.heads, lists, selection.links};
}

Tiling tile_heads(const SparseAttentionForward& arguments, int tile_rows) {
  const int32_t heads = arguments.q.heads / arguments.k.heads;
  // The first and the last member may each have a single row.
  const bool fits = (tile_rows - 2) / heads + 2 <= Link::kMaxMembers;
  return {arguments.queries, heads,
          fits ? tile_rows : std::min(tile_rows / heads, Link::kMaxMembers) * heads};
}

}  // namespace

Links link_queries_to_blocks(const SparseAttentionForward& arguments, int tile_rows,
                             Context& context) {
  Links links = describe(arguments);
  size_groups(links, tile_rows, links.group_size);
  const auto found = link_tiles(merge_tiles, arguments, {links.queries, 1, links.members}, context);
  links.lists = found.lists;
  links.links = found.links;
  return links;
}

TileLists<LinkList> link_tiles_to_blocks(const SparseAttentionForward& arguments, int tile_rows,
                                         Context& context) {
  return link_tiles(merge_tiles, arguments, tile_heads(arguments, tile_rows), context);
}

TileLists<SplitList> link_halves_to_blocks(const SparseAttentionForward& arguments, int tile_rows,
                                           Context& context) {
  return link_tiles(merge_halves, arguments, tile_heads(arguments, tile_rows), context);
}

Links link_blocks_to_queries(const SparseAttentionForward& arguments, Context& context) {
  Links links = describe(arguments);
  size_groups(links, kOwnKeys, links.block_size);
  const int32_t groups = tile_count(links.keys, links.members * links.block_size);
  const int64_t most_pairs = links.queries.rows * (int64_t{arguments.blocks.dim} + 1);
  links.lists = context.take<LinkList>(groups);
  links.links = context.take<Link>(most_pairs);

  const Context::Scope scope(context);
  Counter* ends = context.take<Counter>(groups + 1);
  Pair* pairs = context.take<Pair>(most_pairs);
  const Grid warp_per_query{ceil_div(int64_t{links.queries.rows}, kWarps), kThreads};
  fill_bytes(ends, 0, (groups + 1) * sizeof(Counter), context);
  launch(fill_bags, warp_per_query, context, links, arguments.blocks, ends,
         static_cast<Pair*>(nullptr));
  launch(place_bags, {ceil_div(groups, kThreads), kThreads}, context, links.lists, ends, groups);
  launch(fill_bags, warp_per_query, context, links, arguments.blocks, ends, pairs);
  launch(merge_bags, {groups, kThreads, sizeof(MergeMemory)}, context, links, ends, pairs);
  return links;
}

}  // namespace seamcheck::optimized::cuda
