// A warpgroup finds dq and dk for one chunk of a span, summed over the value heads of a key head.
// A thread holds two tokens of every result.
//
// Within the chunk, A and B^T share one matrix, below its diagonal and above it. Between the
// chunks, the first warpgroup finds A^T and the second B, and they trade these.
#pragma once

#include "optimized/cuda/gdn/hopper/gradient_outputs.cuh"
#include "optimized/cuda/gdn/hopper/gradient_pairs.cuh"
#include "optimized/cuda/gdn/hopper/parked_fragments.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

// How many times a warpgroup has met each of these so far.
struct GradientCounts {
  uint32_t heads = 0, states = 0, trades = 0;
};

template <class T>
class ChunkGradients {
 public:
  using Memory = GradientMemory;

  __device__ __forceinline__ ChunkGradients(const Job<T>& job, Memory& memory, const Span& span,
                                            int chunk, GradientCounts& counts,
                                            ParkedFragments& overlaps)
      : job_(job),
        memory_(memory),
        span_(span),
        chunk_(chunk),
        counts_(counts),
        has_other_(agreed(span.rows > kChunk)),
        has_states_{agreed(span.states[kForward] != kNotKept),
                    agreed(span.states[kBackward] != kNotKept)},
        overlaps_(overlaps) {}

  __device__ __forceinline__ void run(uint32_t number) {
    memory_.keys_ready.wait_until_full(number);
    if (!(chunk_ == 0 || has_other_)) {
#pragma unroll 1
      for (int32_t member = 0; member < job_.group; ++member, ++counts_.heads) pass_head(member);
      return memory_.keys_ready.release(number);
    }
    find_overlaps();
#pragma unroll 1
    for (int32_t member = 0; member < job_.group; ++member, ++counts_.heads) add_head(member);
    change_gain(1);
    if (job_.l2norm) project();
    memory_.keys_ready.release(number);
    store_gradient<T>(job_.dq, span_, chunk_, dq_);
    store_gradient<T>(job_.dk, span_, chunk_, dk_);
  }

 private:
  static constexpr int kPeakExponent = 12;  // Where fp16 puts the largest gradient of a pair.
  static constexpr int kStateVectors = sizeof(KeyTile) / sizeof(uint4) / kGroupThreads;
  using StateVectors = uint4[kStateVectors];

  // The vote tells the compiler that the lanes agree.
  __device__ __forceinline__ static bool agreed(bool condition) {
    return __any_sync(kAllLanes, condition);
  }
  __device__ __forceinline__ void sync_group() const {
    named_barrier_sync(1 + chunk_, kGroupThreads);
  }
  __device__ __forceinline__ int32_t head(int32_t member) const {
    return span_.key_head * job_.group + member;
  }

  __device__ __forceinline__ const KeyTile& q() const { return memory_.q[chunk_]; }
  __device__ __forceinline__ const KeyTile& k() const { return memory_.k[chunk_]; }
  // What the chunk's keys meet in the pairs that this warpgroup finds between the chunks.
  __device__ __forceinline__ const KeyTile& partner() const {
    return chunk_ == 0 ? memory_.q[1] : memory_.k[0];
  }
  __device__ __forceinline__ const KeyTile& values(Memory::Values kind) const {
    return memory_.values[kind][chunk_];
  }
  __device__ __forceinline__ void wait_for(Memory::Values kind) const {
    memory_.values_ready[kind].wait_until_full(counts_.heads);
  }
  __device__ __forceinline__ const Factors& factors(int chunk) const {
    return memory_.factors[counts_.heads % Memory::kHeadStages][chunk];
  }
  __device__ __forceinline__ Paths& paths() const { return memory_.paths[chunk_]; }
  __device__ __forceinline__ SliceTile& own_pairs() const {
    return memory_.pairs[(chunk_ + counts_.trades) % kSpanChunks];
  }

  // A path is the gradient of a pair times its overlap. Above the diagonal it starts at the row.
  __device__ __forceinline__ void find_overlaps() {
    Sums with_q, with_k;
    start_row_products<T>(with_q, q(), 0, k());
    start_row_products<T>(with_k, k(), 0, k());
    wait_for_products<0>(with_q, with_k);
    const int lead = thread_lead();
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      with_q[i] = lead > trail(i) ? with_q[i] : lead < trail(i) ? -with_k[i] : 0.0F;
    }
    Fragments rounded;
    round_to_fragments<T>(rounded, with_q);
    overlaps_.put(rounded);
  }

  // The order leaves time to copy each tile after its buffer has come free.
  __device__ __forceinline__ void add_head(int32_t member) {
    memory_.factors_ready.wait_until_full(counts_.heads);
    const Factors& own = factors(chunk_);
    RowSums ending = {};
    if (has_states_[kForward]) {
      memory_.state_ready.wait_until_full(counts_.states);
      add_state_product(dq_, Memory::kDo, q(), ending, false,
                        [&](int i) { return own.q_reads_at_entry[i] * own.from_state; });
      add_state_product(dk_, Memory::kW, k(), ending, true,
                        [&](int i) { return k_reads_at_entry(i) * own.from_state; });
    }
    if (!has_states_[kForward]) wait_for(Memory::kDo), wait_for(Memory::kW);
    const bool finishes_dv = own.finishes_dv;
    wait_for(Memory::kR);
    memory_.paths_ready.wait_for_room(counts_.heads);
    if (chunk_ == 1) note(paths().passing, ending[0] + ending[1]);
    if (agreed(finishes_dv)) finish_dv(member);

    RowSums crossing = {};
    StateVectors state;
    if (has_other_) {
      add_outer_pairs(crossing, [&] { fetch_state(state, member); });
    } else {
      fetch_state(state, member);
    }
    note_through(state);
    RowSums leaving = {};
    if (has_states_[kBackward]) {
      add_state_product(dk_, Memory::kR, k(), leaving, true,
                        [&](int i) { return own.writes_at_exit[i] * own.to_state; });
    }
    if (chunk_ == 0) note(paths().passing, leaving[0] + leaving[1]);
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      leaving[slot] += chunk_ == 0 ? crossing[slot] : 0.0F;
      ending[slot] += chunk_ == 1 ? crossing[slot] : 0.0F;
    }
    note(paths().leaving, leaving);

    add_inner_pairs(ending);
  }

  // For an absent chunk.
  __device__ __forceinline__ void pass_head(int32_t member) {
    const auto pass_state = [&] {
      memory_.state_ready.wait_until_full(counts_.states);
      memory_.state_ready.release(counts_.states++);
    };
    if (has_states_[kForward]) pass_state();
    memory_.paths_ready.wait_for_room(counts_.heads);
    StateVectors state;
    fetch_state(state, member);
    note_through(state);
    if (has_states_[kBackward]) pass_state();
    wait_for(Memory::kDo);
    memory_.values_ready[0].release(counts_.heads);
    memory_.paths_ready.full(counts_.heads).arrive();
  }

  __device__ __forceinline__ float k_reads_at_entry(int place) const {
    return factors(chunk_).k_reads[place] * fast_exp2(factors(chunk_).log_high[place]);
  }

  // Adds the product of dO, w or r with the state to the gradient of `x`, with each row times
  // factor(its place). The paths of a row are its dot product with `x`.
  template <class Factor>
  __device__ __forceinline__ void add_state_product(KeySums& gradient, Memory::Values kind,
                                                    const KeyTile& x, RowSums& paths,
                                                    bool releases_state, Factor factor) {
    if (kind != Memory::kR) wait_for(kind);
    KeySums product;
    const auto left = values(kind).template operand<kOverColumns>(0, 0);
    const auto right = memory_.state[0].operand<kOverRows>(0, 0);
    begin_product();
#pragma unroll
    for (int k = 0; k < kDim; k += 16) {
      const uint32_t rows = k / kSlice * sizeof(KeyTile) + KeyTile::offset(k % kSlice, 0);
      wgmma<T>(product, moved(left, KeyTile::offset(0, k)), moved(right, rows), k > 0);
    }
    end_product();
    const int place = place_of_row(0, fresh_thread_index());
    const RowSums factors = {factor(place), factor(place + 2)};
    wait_for_products<0>(product);
    if (releases_state) memory_.state_ready.release(counts_.states++);
    RowSums dots = {};
    for_each_element<T>(x, [&](int i, float element) {
      dots[slot_of(i)] += product[i] * element;
      gradient[i] += product[i] * (factors[slot_of(i)] * (kFolds<T> ? 1.0F : gain_));
    });
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) paths[slot] += dots[slot] * factors[slot];
    pin(gradient);
  }

  // By now S is only in the L2 cache.
  __device__ __forceinline__ void fetch_state(StateVectors& state, int32_t member) const {
    const bool is_needed = has_states_[kForward] && has_states_[kBackward];
    const auto* kept = reinterpret_cast<const uint4*>(&job_.scans[kForward].states(
                           span_.states[kForward], head(member), chunk_ * kSlices)) +
                       fresh_thread_index() % kGroupThreads;
#pragma unroll
    for (int i = 0; i < kStateVectors; ++i)
      state[i] = is_needed ? __ldcg(kept + i * kGroupThreads) : uint4{};
  }

  // Waits for dS, and takes one slice of the sum of S * dS, on the diagonals of small products.
  __device__ __forceinline__ void note_through(const StateVectors& state) {
    const int thread = fresh_thread_index() % kGroupThreads;
    float sums[2][4] = {};
    if (has_states_[kBackward]) {
      memory_.state_ready.wait_until_full(counts_.states);
#pragma unroll
      for (int i = 0; i < kStateVectors; ++i) {
        const uint4 d_state = vector_at(memory_.state[chunk_], i * kGroupThreads + thread);
        const uint32_t left[4] = {state[i].x, state[i].y, state[i].z, state[i].w};
        mma_16x8x16<T>(sums[0], left, d_state.x, d_state.z);
        mma_16x8x16<T>(sums[1], left, d_state.y, d_state.w);
      }
    }
    const int row = thread % kWarpSize / 4;
    const float sum = row % 2 == 0 ? sums[0][0] + sums[1][2] : sums[0][1] + sums[1][3];
    if (thread % 4 == row / 2) paths().through[thread / 4] = has_states_[kForward] ? sum : 0.0F;
  }

  __device__ __forceinline__ void finish_dv(int32_t member) const {
    const Gates& gates = job_.gates(span_.first_chunk + chunk_, head(member));
    const int first = span_.skipped_rows(chunk_) * kVectorsPerLine;
#pragma unroll 1
    for (int vector = first + fresh_thread_index() % kGroupThreads; vector < kVectorsPerPanel;
         vector += kGroupThreads) {
      const int row = vector / kVectorsPerLine;
      const float beta = gates.beta[place_of(row)];
      if (scan_applies<T>(beta)) continue;
      T* dv = span_.at<T>(job_.dv, chunk_, row, head(member)) + column_of_vector(vector);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        float w[8];
        load_vector<T>(w, values(Memory::kW), slice * kVectorsPerPanel + vector);
#pragma unroll
        for (float& value : w) value = value * undo_gain<T>(gates, kBackward) * beta;
        store_8(dv + slice * kSlice, w);
      }
    }
  }

  // Rounds gradients of pairs, leaves them in own_pairs() too, and gives their gain.
  __device__ __forceinline__ float round_pairs(Fragments& rounded, Sums& pairs) const {
    float gain = 1;
    if constexpr (std::is_same_v<T, fp16>) {
      float peak = 0;
#pragma unroll
      for (const float pair : pairs) peak = fmaxf(peak, fabsf(pair));
      peak = max_over_lanes(peak);
      sync_group();  // The last peaks have been read.
      if (lane_index() == 0) memory_.peaks[chunk_][group_thread() / kWarpSize] = peak;
      sync_group();
      peak = max_over_lanes<kGroupWarps>(memory_.peaks[chunk_][lane_index() % kGroupWarps]);
      gain = gain_for(peak, kPeakExponent);
      scale(pairs, gain);
    } else {
      sync_group();  // The last pairs have been read.
    }
    round_to_fragments<T>(rounded, pairs);
    const uint32_t row = shared_address(&own_pairs()) + block_offset(0, fresh_thread_index());
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) store_matrices(row ^ block * 32, rounded[block]);
    return gain;
  }

  template <int kCount>
  __device__ __forceinline__ static void scale(float (&sums)[kCount], float factor) {
#pragma unroll
    for (float& sum : sums) sum *= factor;
  }

  // No product may be under way.
  __device__ __forceinline__ void change_gain(float gain) {
    if constexpr (!kFolds<T>) {
      if (agreed(gain != gain_)) {
        scale(dq_, gain * inverse_of_gain(gain_));
        scale(dk_, gain * inverse_of_gain(gain_));
      }
      gain_ = gain;
    }
    pin(dq_), pin(dk_);
  }

  // dK_0 += A^T Q_1 + B^T K_1, dQ_1 += A K_0 and dK_1 += B K_0.
  template <class Meanwhile>
  __device__ __forceinline__ void add_outer_pairs(RowSums& crossing, Meanwhile meanwhile) {
    const auto& values = memory_.values;
    const int place = place_of_row(0, fresh_thread_index());
    const auto row_factor = [&](int i) {
      return chunk_ == 0 ? factors(0).writes_at_exit[i] : k_reads_at_entry(i);
    };
    const RowSums by_row = {row_factor(place), row_factor(place + 2)};

    Sums pairs, overlaps;
    begin_product();
    queue_row_products<T>(pairs, chunk_ == 0 ? values[Memory::kR][0] : values[Memory::kW][1],
                          chunk_ == 0 ? values[Memory::kDo][1] : values[Memory::kR][0]);
    queue_row_products<T>(overlaps, k(), partner());
    wait_for_products<1>(pairs);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const ByColumn<1> by_column(
          chunk_ == 0 ? factors(1).q_reads_at_entry : factors(0).writes_at_exit, block);
#pragma unroll
      for (int e = 0; e < 8; ++e)
        pairs[8 * block + e] = pairs[8 * block + e] * by_row[slot_of(e)] * by_column[e];
    }
    pin(pairs);
    wait_for_products<0>(overlaps);
    float columns[kChunk / 4] = {};
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      crossing[slot_of(i)] += pairs[i] * overlaps[i];
      columns[i / 4 * 2 + i % 2] += pairs[i] * overlaps[i];
    }
    Fragments rounded;
    const float gain = round_pairs(rounded, pairs);
    if (std::is_same_v<T, fp16> && group_thread() == 0) memory_.pair_gains[chunk_] = gain;
    memory_.pairs_ready[chunk_].publish(counts_.trades);
    pin(rounded);
    change_gain(gain);
    meanwhile();
    start_product<T, kOverRows>(dk_, rounded, partner(), true);
    note_columns(paths().across, columns);

    memory_.pairs_ready[1 - chunk_].wait_until_full(counts_.trades++);
    wait_for_products<0>(dk_);
    change_gain(memory_.pair_gains[1 - chunk_]);
    const auto add_traded = [&](KeySums& gradient) {
      start_product<T>(gradient, own_pairs().template operand<kOverRows>(0, 0),
                       memory_.k[1 - chunk_].template operand<kOverRows>(0, 0), true);
      wait_for_products<0>(gradient);
    };
    chunk_ == 0 ? add_traded(dk_) : add_traded(dq_);
  }

  // dQ += A K and dK += A^T Q + (B + B^T) K.
  __device__ __forceinline__ void add_inner_pairs(RowSums& ending) {
    Sums pairs;
    Fragments overlaps;
    overlaps_.get(overlaps);
    find_agreements(pairs);
    float columns[kChunk / 4] = {};
    weigh_inner_pairs(pairs, factors(chunk_), warp_);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const float overlap = element_of<T>(overlaps[i / 8], i % 8);
      ending[slot_of(i)] += pairs[i] * overlap;
      columns[i / 4 * 2 + i % 2] += pairs[i] * overlap;
    }
    note(paths().ending, ending);
    Fragments a, a_transposed, b;
    const float gain = round_pairs(a, pairs);
    sync_group();
    const int lead = thread_lead();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      load_transposed(a_transposed[block], own_pairs(), block);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int lag = lead - trail(8 * block + 2 * i);
        const uint32_t below = first_elements(lag);
        const uint32_t not_above = first_elements(lag + 1);
        b[block][i] = (a[block][i] & ~not_above) | (a_transposed[block][i] & below);
        a[block][i] &= not_above;
        a_transposed[block][i] &= ~below;
      }
    }
    pin(a), pin(a_transposed), pin(b);
    change_gain(gain);
    start_product<T, kOverRows>(dq_, a, k(), true);
    queue_product<T, kOverRows>(dk_, a_transposed, q(), true);
    queue_product<T, kOverRows>(dk_, b, k(), true);
    note_columns(paths().starting, columns);
    memory_.paths_ready.full(counts_.heads).arrive();
    wait_for_products<0>(dq_, dk_);
  }

  // dO r^T on and below the diagonal, and r w^T above it, whose own diagonal gives dbeta.
  __device__ __forceinline__ void find_agreements(Sums& agreements) const {
    Sums above;
    begin_product();
    queue_row_products<T>(agreements, values(Memory::kDo), values(Memory::kR));
    queue_row_products<T>(above, values(Memory::kR), values(Memory::kW));
    wait_for_products<0>(agreements, above);
    memory_.values_ready[0].release(counts_.heads);
    const int lead = thread_lead();
    RowSums d_beta = {};
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if (slot_of(i) == i / 4 % 2 && lead == trail(i)) d_beta[slot_of(i)] = above[i];
      if (lead < trail(i)) agreements[i] = above[i];
    }
    pin(agreements);
    if (lead % 16 == 0 || lead % 16 == 1) {
      float* first = paths().d_beta + row_in_group(0);
      first[0] = d_beta[0];
      first[8] = d_beta[1];
    }
  }

  __device__ __forceinline__ void project() {
    const InverseNorms& norms = job_.inverse_norms(span_.first_chunk + chunk_, span_.key_head);
    const ByRow inverse_q(norms.q), inverse_k(norms.k);
    project_gradient<T>(dq_, q(), {inverse_q[0], inverse_q[2]});
    project_gradient<T>(dk_, k(), {inverse_k[0], inverse_k[2]});
  }

  const Job<T>& job_;
  Memory& memory_;
  const Span& span_;
  const int chunk_;
  GradientCounts& counts_;
  const int warp_ = group_warp();
  const bool has_other_;
  const bool has_states_[2];  // By Direction.
  ParkedFragments& overlaps_;
  KeySums dq_ = {}, dk_ = {};
  float gain_ = 1;  // In fp16 they are held times the gain of the latest pairs.
};

}  // namespace seamcheck::optimized::cuda::gdn::fused
