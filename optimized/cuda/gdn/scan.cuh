// The serial walk over a segment's chunks, in either direction.
//
// A block takes a slice of one head's value columns, and each warp 16 of them. A warp keeps its
// part of the state transposed, in fp32 accumulators. So every result is the left operand of the
// next product without leaving registers, and the warps share only their inputs.
//
// An Engine forms the products with the state: see scan.cu.
#pragma once

#include "seamcheck/optimized/cuda/common/runtime.hpp"
#include "seamcheck/optimized/cuda/gdn/job.cuh"

namespace seamcheck::optimized::cuda::gdn {

constexpr int kScanThreads = kBlocks * kWarpSize;
constexpr int kTileAlignment = 1024;  // Hopper's products take the swizzle from the address.

// A warp's 16 columns by a chunk's tokens, or by a slice of keys.
using Strip = Accumulator[kBlocks];
using StripOperand = FragmentA[kBlocks];

template <class T, int kSlices>
struct KeyTiles {
  T elements[kSlices][kChunk * kSlice];

  __device__ Tile<T, kSlice> operator[](int slice) { return {elements[slice]}; }
};

// A chunk's inputs in shared memory.
template <class T, int kSlices>
struct alignas(kTileAlignment) ScanStage {
  KeyTiles<T, kSlices> k, q;
  Triangle<T> solver, scores;
  Gates gates;
};

template <class T, int kSlices>
struct ScanShared {
  static constexpr int kStages = kSlices <= 2 ? 2 : 1;
  ScanStage<T, kSlices> stages[kStages];
  T source[kChunk * kSlice];  // Of v or dO. It moves to registers at once, so one buffer will do.

  static constexpr std::size_t bytes() {
    static_assert(sizeof(ScanShared) + kTileAlignment <= kMaxSharedBytes);
    return sizeof(ScanShared) + kTileAlignment;
  }
  __device__ static ScanShared& get() {
    char* start = shared_memory();
    return *reinterpret_cast<ScanShared*>(start + (0U - shared_address(start)) % kTileAlignment);
  }
};

// With S -> M S + B for a segment.
enum class Role {
  whole,   // From the true state.
  offset,  // B, from 0. The first segment starts from the true state, and so needs no M.
  factor,  // M, from I, without values.
};

// A block's work.
struct ScanTask {
  Role role;
  int32_t slice, head, segment;
  int32_t index;  // Of the piece.
  Piece piece;
  int32_t first_chunk, chunks;  // Within the piece.
  bool is_first, is_last, is_idle;

  template <class T>
  SEAMCHECK_HOST_DEVICE static int32_t slices(const Job<T>& job, Role role) {
    return role == Role::factor ? job.key_slices : job.value_slices;
  }
  template <class T>
  static int64_t count(const Job<T>& job, Role role) {
    return int64_t{job.segments} * job.value_heads * slices(job, role);
  }

  template <class T>
  __device__ ScanTask(const Job<T>& job, Direction direction, Role role, uint32_t block)
      : role(role),
        slice(block % slices(job, role)),
        head(block / slices(job, role) % job.value_heads),
        segment(block / slices(job, role) / job.value_heads) {
    const TablePlace place = find_tile(job.pieces, job.segment_rows, job.first_segment + segment);
    index = place.entry;
    piece = job.pieces.device[index];
    first_chunk = place.row / kChunk;
    chunks = ceil_div(min(piece.rows - place.row, job.segment_rows), kChunk);
    const bool starts_piece = place.row == 0;
    const bool ends_piece = piece.rows - place.row <= job.segment_rows;
    is_first = direction == kForward ? starts_piece : ends_piece;
    is_last = direction == kForward ? ends_piece : starts_piece;
    is_idle = (!starts_piece && place.row >= piece.rows) || (role != Role::whole && is_last) ||
              (role == Role::factor && is_first);
  }
};

// What a scan has found out about a chunk when it hands it over.
template <class T, int kSlices>
struct ScanStep {
  Chunk chunk;
  ScanStage<T, kSlices>& stage;
  float gain;
  StripOperand source;  // V^T or dO^T.
  Strip to_keys;        // (K S)^T or (K dS)^T.
  Strip to_queries;     // (Q S)^T, if there are outputs. It may still be in flight.
};

template <class T, int kSlices, class Engine, Direction kDirection, bool kOutputs>
class Scan {
 public:
  using Shared = ScanShared<T, kSlices>;
  using Step = ScanStep<T, kSlices>;

  __device__ Scan(const Job<T>& job, const ScanTask& task) : job_(job), task_(task) {}

  __device__ int32_t first_column() const { return task_.slice * kSlice + warp_index() * 16; }

  // Calls advance(step) for each chunk, once the state is read and has decayed. It must add the
  // chunk's own part with write_state().
  template <class Advance>
  __device__ __forceinline__ void run(Advance advance) {
    if (task_.is_idle) return;
    Shared& shared = Shared::get();
    start_copies(0, shared);
    load_state();
    float gain = 1;
    float decay_so_far = 1;
    for (int32_t number = 0; number < task_.chunks; ++number) {
      wait_copies<0>();
      Engine::publish_copies();
      __syncthreads();
      Step step{chunk_at(number), shared.stages[number % Shared::kStages], 1};
      const Gates& gates = step.stage.gates;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        step.source[i] = load_a_km(Tile<T, kSlice>{shared.source}, 16 * i, 16 * warp_index());
      }
      if constexpr (std::is_same_v<T, fp16>) {
        step.gain = task_.role == Role::factor ? gain_for(decay_so_far, kForwardExponent)
                                               : gates.gains[kDirection];
        scale_state(step.gain * inverse_of_gain(gain));
        gain = step.gain;
        decay_so_far *= gates.whole_decay();
      }
      const auto copy_next = [&] {
        __syncthreads();
        start_copies(number + 1, shared);
      };
      // Starting copies takes a while, which products in flight hide.
      if constexpr (Shared::kStages == 2 && !Engine::kAsynchronous) copy_next();
      Engine::template read<kOutputs>(step, state_, state_keeper(step.chunk));
      if constexpr (Engine::kAsynchronous) {
        copy_next();
        warm_cache(number + 2);
      }
      scale_state(gates.whole_decay());
      if constexpr (Engine::kAsynchronous) {
#pragma unroll
        for (Strip& strip : state_) Engine::settle(strip);
      }
      Engine::template wait<kOutputs ? 1 : 0>(step.to_keys);
      advance(step);
#pragma unroll
      for (Strip& strip : state_) Engine::template wait<0>(strip);
      if constexpr (Shared::kStages == 1) copy_next();
    }
    store_state(inverse_of_gain(gain));
  }

  // S += keys^T values, where `values` is transposed like the state. It may stay in flight.
  __device__ __forceinline__ void write_state(KeyTiles<T, kSlices>& keys, StripOperand& values) {
    Engine::write(state_, values, keys);
  }

  // Leaves r or w for the gradients, if those are wanted.
  __device__ __forceinline__ void keep_solved(const Chunk& chunk, const Strip& solved) const {
    if (!keeps()) return;
    Square<T>& kept = job_.scans[kDirection].solved(chunk.number, task_.head, task_.slice);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      store_block(kept.blocks[warp_index()][i], to_operand<T>(solved[i]));
  }

 private:
  static constexpr bool kQueries = kOutputs || kDirection == kBackward;

  __device__ bool keeps() const {
    return !kOutputs && task_.role == Role::whole && job_.scans[kDirection].states;
  }

  __device__ Chunk chunk_at(int32_t number) const {
    const int32_t within = kDirection == kForward ? number : task_.chunks - 1 - number;
    return job_.chunk_of(task_.piece, task_.index, task_.first_chunk + within);
  }

  __device__ Rows<T> source_rows(const Chunk& chunk) const {
    Rows<T> rows = chunk.rows_of<T>(job_.source(kDirection), task_.head, task_.slice * kSlice);
    if (task_.role == Role::factor) rows.columns = 0;
    return rows;
  }

  __device__ __forceinline__ auto state_keeper(const Chunk& chunk) const {
    const int slices = keeps() ? job_.key_slices : 0;
    Square<T>* squares =
        keeps() ? &job_.scans[kDirection].states(chunk.number, task_.head, task_.slice * slices)
                : nullptr;
    return [=](int slice, int block, const FragmentA& state) {
      if (slice < slices) store_block(squares[slice].blocks[warp_index()][block], state);
    };
  }

  __device__ __forceinline__ void scale_state(float factor) {
#pragma unroll
    for (Strip& strip : state_) {
#pragma unroll
      for (Accumulator& block : strip) block = block * factor;
    }
  }

  __device__ __forceinline__ void start_copies(int32_t number, Shared& shared) const {
    if (number >= task_.chunks) return;
    const Chunk chunk = chunk_at(number);
    auto& stage = shared.stages[number % Shared::kStages];
    const auto load_keys = [&](KeyTiles<T, kSlices>& tiles, const View& view) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        load_tile_async<kChunk, kScanThreads>(tiles[slice],
                                              chunk.rows_of<T>(view, key_head_, slice * kSlice));
      }
    };
    load_tile_async<kChunk, kScanThreads>(Tile<T, kSlice>{shared.source}, source_rows(chunk));
    load_keys(stage.k, job_.k);
    copy_async<kScanThreads>(stage.gates, job_.gates(chunk.number, task_.head));
    copy_async<kScanThreads>(stage.solver, job_.scans[kDirection].solver(chunk.number, task_.head));
    if constexpr (kQueries) {
      load_keys(stage.q, job_.q);
      copy_async<kScanThreads>(stage.scores, job_.scores(chunk.number, task_.head));
    }
    commit_copies();
  }

  // A step on Hopper is no longer than a trip to memory, so the chunk after next is called to L2.
  __device__ __forceinline__ void warm_cache(int32_t number) const {
    if (number >= task_.chunks) return;
    constexpr int kLine = 128;
    const Chunk chunk = chunk_at(number);
    const auto warm = [&](const auto& object) {
      const char* line = reinterpret_cast<const char*>(&object) + threadIdx.x * kLine;
      if (threadIdx.x * kLine < sizeof(object)) Engine::prefetch(line);
    };
    warm(job_.gates(chunk.number, task_.head));
    warm(job_.scans[kDirection].solver(chunk.number, task_.head));
    if constexpr (kQueries) warm(job_.scores(chunk.number, task_.head));
    const int row = min(static_cast<int>(threadIdx.x) / 2, chunk.rows() - 1);
    const int column = threadIdx.x % 2 * kSlice;
    Engine::prefetch(chunk.at<T>(job_.k, row, key_head_) + column);
    if constexpr (kQueries) Engine::prefetch(chunk.at<T>(job_.q, row, key_head_) + column);
    const Rows<T> source = source_rows(chunk);
    if (source.columns > column) Engine::prefetch(source.first + row * source.stride);
  }

  // Calls body(element, key, column) for the lane's elements of a state of `columns` columns.
  template <class Body>
  __device__ __forceinline__ void for_each_element(int columns, Body body) {
#pragma unroll
    for (int block = 0; block < kSlices * kBlocks; ++block) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        // Both sizes are multiples of 8, so the warp decides as one.
        const bool exists = 16 * block + e / 4 * 8 < job_.key_dim &&
                            first_column() + Accumulator::row_slot(e) * 8 < columns;
        if (!exists) continue;
        body(state_[block / kBlocks][block % kBlocks][e], 16 * block + Accumulator::column(e),
             first_column() + Accumulator::row(e));
      }
    }
  }

  __device__ float* state_in(const View& view) const {
    return view.present() ? view.at<float>(0, task_.index, task_.head) : nullptr;
  }

  __device__ __forceinline__ void load_state() {
    if (kDirection == kForward && !kOutputs && task_.role == Role::factor) {
      return for_each_element(job_.key_dim, [](float& value, int key, int column) {
        value = key == column ? 1.0F : 0.0F;
      });
    }
    const float* from = nullptr;
    if (task_.is_first) {
      from = state_in(job_.start(kDirection));
    } else if (task_.role == Role::whole) {
      from = &job_.scans[kDirection].carried(task_.segment + (kDirection == kForward ? -1 : 1),
                                             task_.head);
    }
    if (from == nullptr) return;
    const int columns = job_.value_dim;
    for_each_element(
        columns, [&](float& value, int key, int column) { value = from[key * columns + column]; });
  }

  __device__ __forceinline__ void store_state(float factor) {
    // M goes to both directions, and the forward one takes it transposed.
#pragma unroll 1
    for (int way = kForward; way <= (task_.role == Role::factor ? kBackward : kForward); ++way) {
      float* to = task_.is_last ? state_in(job_.end(kDirection)) : nullptr;
      int columns = job_.value_dim;
      if (task_.role == Role::offset)
        to = &job_.scans[kDirection].carried(task_.segment, task_.head);
      if (task_.role == Role::factor && job_.scans[way].runs) {
        to = &job_.scans[way].factors(task_.segment, task_.head);
        columns = job_.key_dim;
      }
      if (to == nullptr) continue;
      const bool transposes = task_.role == Role::factor && way == kForward;
      const int key_stride = transposes ? 1 : columns;
      const int column_stride = transposes ? columns : 1;
      for_each_element(columns, [&](float& value, int key, int column) {
        to[key * key_stride + column * column_stride] = value * factor;
      });
    }
  }

  const Job<T>& job_;
  const ScanTask& task_;
  const int32_t key_head_ = task_.head / job_.group;
  Strip state_[kSlices];
};

}  // namespace seamcheck::optimized::cuda::gdn
