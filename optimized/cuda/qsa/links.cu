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
// The members of this many links are found in shared memory, where atomics are cheap.
constexpr int kSharedLinks = 5632;
constexpr std::size_t kMergeBytes = (2 * kBitmapWords + kSharedLinks + kWarps) * sizeof(int32_t);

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

// Writes the distinct items below `limit` to `links`, and returns their count. The whole block
// calls; for_each_pair(visit) gives this thread's share of the bag.
template <class ForEachPair>
__device__ __forceinline__ int32_t merge_pairs(int32_t limit, Link* links,
                                               ForEachPair for_each_pair) {
  SharedArena arena;
  uint32_t* marks = arena.take<uint32_t>(kBitmapWords);
  int32_t* places = arena.take<int32_t>(kBitmapWords);
  uint32_t* members = arena.take<uint32_t>(kSharedLinks);
  int32_t* scratch = arena.take<int32_t>(kWarps);
  int32_t count = 0;
  for (int32_t first = 0, items = 0; first < limit; first += items) {
    items = min(limit - first, kBitmapWords * 32);
    const auto for_each_in_window = [&](auto visit) {
      for_each_pair([&](Pair pair) {
        const int32_t index = pair.item - first;
        if (index >= 0 && index < items) visit(index / 32, 1U << index % 32, pair.member);
      });
    };
    const int words = ceil_div(items, 32);
    for (int word = threadIdx.x; word < words; word += kThreads) marks[word] = 0;
    __syncthreads();
    for_each_in_window([&](int word, uint32_t bit, int) { atomicOr(marks + word, bit); });
    __syncthreads();

    const int share = ceil_div(words, kThreads);
    const int begin = threadIdx.x * share;
    const int end = min(begin + share, words);
    int32_t marked = 0;
    for (int word = begin; word < end; ++word) marked += __popc(marks[word]);
    const BlockSum sum = sum_over_block<kThreads>(marked, scratch);
    Link* found = links + count;
    int32_t place = sum.before;
    for (int word = begin; word < end; ++word) {
      places[word] = place;
      for (uint32_t left = marks[word]; left != 0; left &= left - 1) {
        found[place++] = {first + word * 32 + __ffs(left) - 1, 0};
      }
    }
    count += sum.total;
    const int32_t shared_links = min(sum.total, kSharedLinks);
    for (int32_t i = threadIdx.x; i < shared_links; i += kThreads) members[i] = 0;
    __syncthreads();
    for_each_in_window([&](int word, uint32_t bit, int member) {
      const int32_t i = places[word] + __popc(marks[word] & (bit - 1));
      if (i < kSharedLinks) {
        atomicOr(members + i, 1U << member);
      } else {
        atomicOr(&found[i].members, 1U << member);
      }
    });
    __syncthreads();
    for (int32_t i = threadIdx.x; i < shared_links; i += kThreads) found[i].members = members[i];
  }
  return count;
}

// The lanes of a warp share out the blocks that a query sees.
template <class Visit>
__device__ __forceinline__ void for_each_block(const View& blocks, int32_t block_size,
                                               const Piece& piece, int32_t row, Visit visit) {
  const int32_t tokens = piece.position(row) + 1;
  const int32_t candidates = tokens / block_size;
  const int32_t* ids = row_of<int32_t>(blocks, piece, row, 0);
#pragma unroll 4
  for (int slot = lane_index(); slot < blocks.dim; slot += kWarpSize) {
    const int32_t id = ids[slot];
    if (id >= 0 && id < candidates) visit(id);
  }
  if (lane_index() == 0 && tokens % block_size != 0) visit(candidates);
}

__global__ void __launch_bounds__(kThreads)
    merge_query_groups(const Links links, const View blocks, int64_t links_per_query) {
  const TablePlace place = find_tile(links.queries, links.members, blockIdx.x);
  const Piece piece = links.queries.device[place.entry];
  const int32_t members = min(links.members, piece.rows - place.row);
  if (members <= 0) return;
  const int64_t first = (piece.offset + place.row) * links_per_query;
  const int32_t limit = piece.position(place.row + members - 1) / links.block_size + 1;
  const int32_t count = merge_pairs(limit, links.links + first, [&](auto visit) {
    for (int32_t member = warp_index(); member < members; member += kWarps) {
      for_each_block(blocks, links.block_size, piece, place.row + member, [&](int32_t id) {
        visit(Pair{id, member});
      });
    }
  });
  if (threadIdx.x == 0) links.lists[blockIdx.x] = {first, count};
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
  const int32_t count = merge_pairs(limit, links.links + first, [&](auto visit) {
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

}  // namespace

Links link_queries_to_blocks(const SparseAttentionForward& arguments, int tile_rows,
                             Context& context) {
  Links links = describe(arguments);
  size_groups(links, tile_rows, links.group_size);
  const int32_t groups = tile_count(links.queries, links.members);
  const int64_t links_per_query =
      std::min(arguments.blocks.dim, links.keys.most_rows() / links.block_size) + 1;
  links.lists = context.take<LinkList>(groups);
  links.links = context.take<Link>(links.queries.rows * links_per_query);
  launch(merge_query_groups, {groups, kThreads, kMergeBytes}, context, links, arguments.blocks,
         links_per_query);
  return links;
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
  launch(merge_bags, {groups, kThreads, kMergeBytes}, context, links, ends, pairs);
  return links;
}

}  // namespace seamcheck::optimized::cuda
