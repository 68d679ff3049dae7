#include "optimized/cuda/attention/hopper/schedule.cuh"

namespace seamcheck::optimized::cuda::hopper {
namespace {

// A section with this many jobs in each sequence ends on short ones, which even out the blocks.
constexpr int32_t kEnoughKeyJobs = 256;
constexpr int32_t kEnoughQueryJobs = 512;

// A block for each tile, and a thread for each of its rows.
__global__ void describe_tiles(const Tiling tiling, const Schedule schedule) {
  if (blockIdx.x == 0 && threadIdx.x == 0) *schedule.taken = 0;
  const Table<Piece> own_table = tiling.keeps_keys ? tiling.keys : tiling.queries;
  const TablePlace place = find_tile(own_table, tiling.own_rows, blockIdx.x);
  const Piece own = own_table.device[place.entry];
  const Piece other = (tiling.keeps_keys ? tiling.queries : tiling.keys).device[place.entry];
  const auto seen_by = [&](int32_t row) {
    return tiling.keeps_keys ? tiling.mask.queries_of(own, row, other)
                             : tiling.mask.keys_of(own, row, other);
  };
  const int32_t end_row = own.rows - place.row;
  const int32_t first_row = end_row - tiling.own_rows;
  const int32_t row = first_row + static_cast<int32_t>(threadIdx.x);
  schedule.ranges[int64_t{blockIdx.x} * tiling.own_rows + threadIdx.x] =
      row >= 0 ? seen_by(row) : RowRange{};
  if (threadIdx.x != 0) return;

  Job job{};
  job.steps = Job::kNone;
  if (end_row > 0) {
    const RowRange first = seen_by(max(first_row, 0));
    const RowRange last = seen_by(end_row - 1);
    const int32_t skipped = (other.rows - last.end) / tiling.step_rows;
    const int32_t end = tiling.keeps_keys ? other.rows - skipped * tiling.step_rows : last.end;
    job.own = {first_row, own.first_row, 0, own.batch};
    job.other = {end - tiling.step_rows, other.first_row, 0, other.batch};
    job.steps = last.end > first.begin ? ceil_div(end - first.begin, tiling.step_rows) : 0;
    job.tile = blockIdx.x;
    job.other_tile = first_tile(other, place.entry, tiling.step_rows) + skipped;
    // Absent queries are just not stored, but absent keys would add to dq.
    if (!tiling.keeps_keys || first_row >= 0) job.open = {last.begin, first.end};
  }
  schedule.jobs[blockIdx.x] = job;
}

int32_t count_section_heads(const Tiling& tiling, int32_t tiles) {
  const int32_t mean_tiles = tiles / tiling.queries.count;
  int32_t heads = 1;
  const int32_t enough = tiling.keeps_keys ? kEnoughKeyJobs : kEnoughQueryJobs;
  while (heads < tiling.query_heads &&
         (heads * mean_tiles < enough || tiling.query_heads % heads != 0)) {
    ++heads;
  }
  return heads;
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
                          context.take<uint32_t>(1),
                          tiles,
                          tiling.query_heads,
                          count_section_heads(tiling, tiles),
                          tiling.query_heads / tiling.key_heads,
                          tiling.keeps_keys};
  launch(describe_tiles, {tiles, tiling.own_rows}, context, tiling, schedule);
  return schedule;
}

}  // namespace seamcheck::optimized::cuda::hopper
