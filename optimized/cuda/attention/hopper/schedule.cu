#include "optimized/cuda/attention/hopper/schedule.cuh"

namespace seamcheck::optimized::cuda::hopper {
namespace {

// A section with this many jobs in each sequence ends on short ones, which even out the blocks.
constexpr int32_t kEnoughKeyJobs = 256;
constexpr int32_t kEnoughQueryJobs = 512;
// Only the last section needs that, and the keys of a smaller one fit L2 better.
constexpr int32_t kEarlyQueryJobs = 128;

// A job that keeps keys serves several heads if it stays this short, and leaves enough jobs.
constexpr int32_t kMostJobSteps = 512;
constexpr int32_t kLeastJobs = 512;

// The whole warp calls. Nothing here follows the card, so all cards sum in the same order.
__device__ JobOrder choose_order(const Tiling& tiling, int32_t tiles) {
  // Means over the pieces, weighed by their work.
  float work = 0, queries = 0, keys = 0;
  for (int32_t i = lane_index(); i < tiling.queries.count; i += kWarpSize) {
    const float query_rows = tiling.queries.device[i].rows;
    const float key_rows = tiling.keys.device[i].rows;
    work += query_rows * key_rows;
    queries += query_rows * key_rows * query_rows;
    keys += query_rows * key_rows * key_rows;
  }
  work = fmaxf(sum_over_lanes(work), 1);
  queries = sum_over_lanes(queries) / work;
  keys = sum_over_lanes(keys) / work;

  JobOrder order{tiling.packed_heads, 1};
  if (tiling.keeps_keys) {
    const float window = tiling.mask.left + tiling.mask.right + tiling.own_rows;
    const float span = fminf(queries, window);
    const float steps = span / tiling.step_rows;
    order.orders_queries = span <= tiling.ordered_span;
    const int32_t group_size = tiling.query_heads / tiling.key_heads;
    for (int32_t heads = 2; heads <= group_size && heads * steps <= kMostJobSteps &&
                            tiles * (tiling.query_heads / heads) >= kLeastJobs;
         ++heads) {
      if (group_size % heads == 0) order.job_heads = heads;
    }
  }
  const float own_tiles = (tiling.keeps_keys ? keys : queries) / tiling.own_rows;
  const auto section_with = [&](int32_t enough, int32_t jobs) {
    const float least = enough / (ceilf(own_tiles) * tiling.job_blocks);
    int32_t size = 1;
    while (size < jobs && (size < least || jobs % size != 0)) ++size;
    return size;
  };
  const int32_t jobs = tiling.query_heads / order.job_heads;
  const int32_t last_jobs =
      section_with(tiling.keeps_keys ? kEnoughKeyJobs : kEnoughQueryJobs, jobs);
  order.last_section = jobs - last_jobs;
  order.section_jobs =
      tiling.keeps_keys ? last_jobs : section_with(kEarlyQueryJobs, order.last_section);
  return order;
}

// One piece of each side.
struct PiecePair {
  const Tiling& tiling;
  Piece own, other;

  __device__ const Watchers* watchers() const {
    return tiling.inverse.watchers == nullptr ? nullptr : tiling.inverse.watchers + own.offset;
  }
  __device__ RowRange seen_by(int32_t row) const {
    if (!tiling.keeps_keys) return keys_seen(tiling.mask, tiling.key_range, own, row, other);
    return watchers() ? watchers()[row].possible : tiling.mask.queries_of(own, row, other);
  }

  // Moves the `end` of a tile's keys up to where its neighbours' steps end too. The tile ends
  // `from_end` rows before the piece. Counting from key 0, where there is room, adds no step.
  __device__ int32_t align(int32_t end, int32_t from_end) const {
    const int32_t last_row = own.rows - from_end / tiling.aligned_rows * tiling.aligned_rows - 1;
    const int32_t steps = ceil_div(seen_by(last_row).end, tiling.step_rows);
    const int32_t top = min(int64_t{steps} * tiling.step_rows, int64_t{other.rows});
    return end + (top - end) % tiling.step_rows;
  }

  // The tiles of queries that a tile of keys reaches, counted from the end. Neither bound rises
  // with `end_row`. Keys that fall between two queries of a tile still reach it, so that the jobs
  // of one tile of queries are neighbours.
  __device__ RowRange query_tiles(int32_t end_row) const {
    const int32_t all = ceil_div(other.rows, tiling.step_rows);
    if (end_row > own.rows) return {0, 0};
    const int32_t end = end_row > 0 ? seen_by(end_row - 1).end : 0;
    if (end == 0) return {all, all};
    const int32_t begin = seen_by(max(end_row - tiling.own_rows, 0)).begin;
    return {(other.rows - end) / tiling.step_rows, ceil_div(other.rows - begin, tiling.step_rows)};
  }
};

// A block for each tile, and a thread for each of its rows.
__global__ void describe_tiles(const __grid_constant__ Tiling tiling, const Schedule schedule) {
  if (blockIdx.x == 0 && warp_index() == 0) {
    const JobOrder order = choose_order(tiling, schedule.tiles);
    if (threadIdx.x == 0) {
      *schedule.order = order;
      *schedule.taken = 0;
    }
  }
  const Table<Piece> own_table = tiling.keeps_keys ? tiling.keys : tiling.queries;
  const TablePlace place = find_tile(own_table, tiling.own_rows, blockIdx.x);
  const PiecePair pair{tiling, own_table.device[place.entry],
                       (tiling.keeps_keys ? tiling.queries : tiling.keys).device[place.entry]};
  const int32_t end_row = pair.own.rows - place.row;
  const int32_t first_row = end_row - tiling.own_rows;
  const int32_t row = first_row + static_cast<int32_t>(threadIdx.x);
  auto* ranges = reinterpret_cast<RowRange*>(shared_memory());
  if (row < end_row) {
    ranges[threadIdx.x] = row >= 0 ? pair.seen_by(row) : RowRange{};
    schedule.ranges[int64_t{blockIdx.x} * tiling.own_rows + threadIdx.x] = ranges[threadIdx.x];
  }
  __syncthreads();
  if (warp_index() != 0) return;
  const int32_t first_real = max(first_row, 0);
  Extent extent = Extent::of(ranges + (first_real - first_row), end_row - first_real);
  if (const Watchers* watchers = pair.watchers(); watchers != nullptr && end_row > 0) {
    extent.all = {watchers[end_row - 1].certain.begin, watchers[first_real].certain.end};
    const bool inexact = Watchers::any_inexact(watchers + first_real, end_row - first_real);
    if (threadIdx.x == 0) {
      schedule.exact_ranges[blockIdx.x] =
          inexact ? tiling.inverse.seen + pair.other.offset : nullptr;
    }
  }
  if (threadIdx.x != 0) return;

  Job job{};
  job.steps = Job::kNone;
  if (end_row > 0) {
    int32_t end = extent.some.end;
    if (tiling.keeps_keys) {
      const RowRange reached = pair.query_tiles(end_row);
      end = pair.other.rows - reached.begin * tiling.step_rows;
      job.steps = reached.end - reached.begin;
      job.other_tile = first_tile(pair.other, place.entry, tiling.step_rows) + reached.begin;
      job.first_until = pair.query_tiles(first_row).begin - reached.begin;
      job.last_from = pair.query_tiles(end_row + tiling.own_rows).end - reached.begin;
    } else {
      if (tiling.aligned_rows > 0 && end > extent.some.begin) end = pair.align(end, place.row);
      job.steps = ceil_div(end - extent.some.begin, tiling.step_rows);
      // One step of absent keys gives such a tile its zeros.
      if (job.steps == 0) job.steps = tiling.merges ? Job::kNone : 1;
    }
    job.own = {first_row, pair.own.first_row, 0, pair.own.batch};
    job.other = {end - tiling.step_rows, pair.other.first_row, 0, pair.other.batch};
    job.tile = blockIdx.x;
    // Absent queries are just not stored, but absent keys would add to dq.
    if (!tiling.keeps_keys || first_row >= 0) job.open = extent.all;
  }
  schedule.jobs[blockIdx.x] = job;
}

}  // namespace

Schedule make_schedule(const Tiling& tiling, Context& context) {
  const int32_t tiles =
      tile_count(tiling.keeps_keys ? tiling.keys : tiling.queries, tiling.own_rows);
  if (int64_t{tiles} * tiling.query_heads > std::numeric_limits<int32_t>::max()) {
    throw std::length_error("attention has more tiles than a CUDA kernel can count");
  }
  const Schedule schedule{context.take<Job>(tiles),
                          context.take<RowRange>(int64_t{tiles} * tiling.own_rows),
                          context.take<JobOrder>(1),
                          context.take<uint32_t>(1),
                          tiles,
                          tiling.query_heads,
                          tiling.query_heads / tiling.key_heads,
                          tiling.keeps_keys,
                          tiling.inverse.seen ? context.take<const RowRange*>(tiles) : nullptr};
  const int threads = ceil_div(tiling.own_rows, kWarpSize) * kWarpSize;
  launch(describe_tiles, {tiles, threads, threads * sizeof(RowRange)}, context, tiling, schedule);
  return schedule;
}

}  // namespace seamcheck::optimized::cuda::hopper
