// All the tokens' gradients, in one pass over what the scans left. A block stays on its
// multiprocessor and takes one span and key head after another. Two warpgroups take a chunk each
// (gradient_chunk.cuh). In a third, one warp lists the spans, one copies, and two work on
// the gates (gradient_gates.cuh).
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/gdn/hopper/gradient_chunk.cuh"
#include "optimized/cuda/gdn/hopper/gradient_gates.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {
namespace {

constexpr int kChunkThreads = kSpanChunks * kGroupThreads;
constexpr int kThreads = kGroupThreads + kChunkThreads;
constexpr int kHelperRegisters = 24;
constexpr int kChunkRegisters = 240;

template <class T>
struct GradientWork {
  CUtensorMap q, k, d_o;
  HomeMaps homes;
  Job<T> job;
};

// One thread copies each tile as its buffer comes free.
template <class T>
class Copier {
 public:
  __device__ __forceinline__ Copier(const GradientWork<T>& work, GradientMemory& memory)
      : work_(work), job_(work.job), memory_(memory) {}

  __device__ __forceinline__ void run() {
    memory_.spans.for_each<false>([&](const Span& span, uint32_t number) {
#pragma unroll 1
      for (int32_t member = 0; member < job_.group; ++member) copy_head(span, number, member);
    });
  }

 private:
  using Memory = GradientMemory;

  __device__ __forceinline__ void copy_head(const Span& span, uint32_t number, int32_t member) {
    copy_state(span, member, kForward);
    memory_.values_ready[0].wait_for_room(number * job_.group + member);
#pragma unroll 1
    for (int kind = 0; kind < Memory::kKinds; ++kind) copy_values(span, member, kind);
    if (member == 0) {
      Barrier& done = memory_.keys_ready.fill(number, 2 * span.chunks() * sizeof(KeyTile));
#pragma unroll 1
      for (int chunk = 0; chunk < span.chunks(); ++chunk) {
        memory_.q[chunk].load(work_.q, corner_in(span, chunk, span.key_head), done);
        memory_.k[chunk].load(work_.k, corner_in(span, chunk, span.key_head), done);
      }
    }

    copy_state(span, member, kBackward);
    if (member + 1 == job_.group) prefetch_keys(number + 1);
  }

  // Their buffer comes free only just before they are needed.
  __device__ __forceinline__ void prefetch_keys(uint32_t number) const {
    memory_.spans.wait_until_full(number);
    const Span& span = memory_.spans[number];
#pragma unroll 1
    for (int chunk = 0; chunk < span.chunks(); ++chunk) {
      KeyTile::prefetch(work_.q, corner_in(span, chunk, span.key_head));
      KeyTile::prefetch(work_.k, corner_in(span, chunk, span.key_head));
    }
  }

  __device__ __forceinline__ static Corner corner_in(const Span& span, int chunk, int32_t head) {
    return {-span.skipped_rows(chunk), span.first_token + chunk * kChunk, head, span.batch};
  }

  __device__ __forceinline__ void copy_values(const Span& span, int32_t member, int kind) const {
    const HomeOfHead place(job_, kind == Memory::kR ? kForward : kBackward, span.key_head, member);
    const CUtensorMap& map = kind == Memory::kDo ? work_.d_o : work_.homes.maps[place.home];
    Barrier& done = memory_.values_ready[kind].full(0);
    done.arrive_expecting(span.chunks() * sizeof(KeyTile));
#pragma unroll 1
    for (int chunk = 0; chunk < span.chunks(); ++chunk) {
      const Corner corner = place.corner(corner_in(span, chunk, 0), span.offset + chunk * kChunk);
      memory_.values[kind][chunk].load(map, corner, done);
    }
  }

  __device__ __forceinline__ void copy_state(const Span& span, int32_t member, Direction way) {
    if (span.states[way] == kNotKept) return;
    const auto& kept =
        job_.scans[way].states(span.states[way], span.key_head * job_.group + member);
    copy_bytes(memory_.state, &kept, sizeof memory_.state,
               memory_.state_ready.fill(states_++, sizeof memory_.state));
  }

  const GradientWork<T>& work_;
  const Job<T>& job_;
  Memory& memory_;
  uint32_t states_ = 0;
};

// One thread.
template <class T>
__device__ __forceinline__ void list_spans(const Job<T>& job, GradientMemory& memory) {
  uint32_t posted = 0;
  const auto post = [&](const Span& span) {
    memory.spans[posted] = span;
    memory.spans.full(posted++).arrive();
  };
#pragma unroll 1
  for (int32_t number = blockIdx.x; number < tile_count(job.pieces, kSpan) * job.key_heads;
       number += gridDim.x) {
    const auto [index, row] = find_tile(job.pieces, kSpan, number / job.key_heads);
    const Piece& piece = job.pieces.device[index];
    if (row >= piece.rows) continue;
    memory.spans.wait_for_room(posted);
    post({min(piece.rows - row, kSpan),
          number % job.key_heads,
          first_tile(piece, index, kChunk) + row / kChunk,
          piece.batch,
          piece.first_row + row,
          piece.offset + row,
          {place_of_state(job, kForward, piece, index, row),
           place_of_state(job, kBackward, piece, index, row + kSpan)}});
  }
  memory.spans.wait_for_room(posted);
  post({.states = {kNotKept, kNotKept}});
}

// A warp finds a chunk's Factors two heads ahead, and finishes its dg and dbeta.
template <class T>
__device__ __forceinline__ void serve_gates(const Job<T>& job, GradientMemory& memory, int chunk) {
  constexpr int kAhead = GradientMemory::kHeadStages;
  const auto span_of = [&](uint32_t step) -> const Span& { return memory.spans[step / job.group]; };
  const auto head_of = [&](uint32_t step) {
    return span_of(step).key_head * job.group + step % job.group;
  };
  uint32_t end = ~0U;  // Of the steps, once it is known.
#pragma unroll 1
  for (uint32_t next = 0; next < kAhead || next - kAhead < end; ++next) {
    Factors& factors = memory.factors[next % kAhead][chunk];
    if (next >= kAhead) {
      const uint32_t step = next - kAhead;
      memory.paths_ready.wait_until_full(step);
      const auto done = [&] { memory.paths_ready.release(step); };
      if (chunk < span_of(step).chunks()) {
        store_gate_gradients(job, span_of(step), chunk, head_of(step), factors, memory.paths, done);
      } else {
        done();
      }
      if ((step + 1) % job.group == 0) memory.spans.release(step / job.group);
    }
    if (next >= end) continue;
    memory.spans.wait_until_full(next / job.group);
    if (span_of(next).is_end()) end = next;
    __syncwarp();
    if (chunk < span_of(next).chunks())
      find_factors(job, span_of(next), chunk, head_of(next), factors);
    memory.factors_ready.full(next).arrive();
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    gradients(const __grid_constant__ GradientWork<T> work) {
  auto& memory = shared_as<GradientMemory>();
  if (threadIdx.x == 0) {
    constexpr int kFinishers = kSpanChunks * kWarpSize;
    memory.spans.initialize(1, kChunkThreads + kFinishers + 1);
    memory.keys_ready.initialize(1, kChunkThreads);
    memory.state_ready.initialize(1, kChunkThreads);
    for (auto& handover : memory.values_ready) handover.initialize(1, kChunkThreads);
    for (auto& handover : memory.pairs_ready) handover.initialize(kGroupThreads, 1);
    memory.factors_ready.initialize(kFinishers, 1);
    memory.paths_ready.initialize(kChunkThreads, kFinishers);
  }
  fence_async_proxy();
  __syncthreads();
  const int chunk = group_index() - 1;
  if (chunk >= 0) {
    grow_registers<kChunkRegisters>();
    GradientCounts counts;
    ParkedFragments overlaps;
    memory.spans.for_each<true>([&](const Span& span, uint32_t number) {
      ChunkGradients<T>(work.job, memory, span, chunk, counts, overlaps).run(number);
    });
  } else {
    shrink_registers<kHelperRegisters>();
    const int warp = group_warp();
    if (warp < kSpanChunks) {
      serve_gates(work.job, memory, warp);
    } else if (elect_one_lane()) {
      if (warp == kSpanChunks) list_spans(work.job, memory);
      if (warp == kSpanChunks + 1) Copier<T>(work, memory).run();
    }
  }
}

}  // namespace

template <class T>
void differentiate(const Job<T>& job, Context& context) {
  if (context.sizing()) return;
  static_assert(sizeof(GradientMemory) <= kSharedBytes);
  const GradientWork<T> work{map_panels(job.q, kChunk), map_panels(job.k, kChunk),
                             map_panels(job.d_o, kChunk), HomeMaps(job.homes), job};
  const int64_t blocks = std::min<int64_t>(int64_t{tile_count(job.pieces, kSpan)} * job.key_heads,
                                           multiprocessor_count());
  launch(gradients<T>, {blocks, kThreads, sizeof(GradientMemory)}, context, work);
}

template void differentiate(const Job<bf16>&, Context&);
template void differentiate(const Job<fp16>&, Context&);

}  // namespace seamcheck::optimized::cuda::gdn::fused
