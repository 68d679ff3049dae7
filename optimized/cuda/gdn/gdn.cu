// Takes the scratch of the gated delta rule and queues its stages. job.cuh has the algorithm.
#include <algorithm>

#include "optimized/cuda/common/dispatch.cuh"
#include "optimized/cuda/gdn/fused.cuh"
#include "optimized/cuda/gdn/gdn.hpp"
#include "optimized/cuda/gdn/job.cuh"

namespace seamcheck::optimized::cuda {
namespace gdn {
namespace {

constexpr int64_t kFewestChunksInSegment = 4;

struct Wanted {
  bool scans[2];  // By Direction.
  bool queries;
  bool token_gradients;
  bool hopper;
};

template <class Element>
View take_like(View view, DType dtype, Context& context) {
  view.dtype = dtype;
  view.head_stride = view.dim;
  view.token_stride = view.head_stride * view.heads;
  view.batch_stride = view.token_stride * view.tokens;
  view.data = context.take<Element>(view.batch_stride * view.batch);
  return view;
}

template <class Object>
void take(PerChunk<Object>& scratch, int64_t chunks, int32_t heads, int32_t width,
          Context& context) {
  scratch = {context.take<Object>(chunks * heads * width), heads, width};
}

template <class T>
void take_common_scratch(Job<T>& job, const Wanted& wanted, bool is_cut, Context& context) {
  take(job.gates, job.chunks, job.value_heads, 1, context);
  for (const Direction direction : {kForward, kBackward}) {
    ScanScratch<T>& scan = job.scans[direction];
    scan.runs = wanted.scans[direction];
    if (!scan.runs || !is_cut) continue;
    const int32_t segments = job.most_segments.count;
    take(scan.factors, segments, job.value_heads, job.key_dim * job.key_dim, context);
    take(scan.carried, segments, job.value_heads, job.key_dim * job.value_dim, context);
  }
}

template <class T>
void take_portable_scratch(Job<T>& job, const Wanted& wanted, bool is_cut, Context& context) {
  const auto per_value_head = [&](auto& scratch, int32_t width) {
    take(scratch, job.chunks, job.value_heads, width, context);
  };
  if (wanted.queries) per_value_head(job.scores, 1);
  for (ScanScratch<T>& scan : job.scans) {
    // The factors of both directions come from a forward scan.
    if (scan.runs || is_cut) per_value_head(scan.solver, 1);
    if (!wanted.token_gradients) continue;
    per_value_head(scan.states, job.value_slices * job.key_slices);
    per_value_head(scan.solved, job.value_slices);
  }
  if (!wanted.token_gradients) return;
  take(job.pair_gradients, job.chunks, job.key_heads, 1, context);
  per_value_head(job.inner_paths, kChunk);
  per_value_head(job.edge_paths, job.key_slices);
}

template <class T>
void take_fused_scratch(Job<T>& job, const Wanted& wanted, bool is_cut, Context& context) {
  using namespace fused;
  if (job.l2norm || wanted.token_gradients) {
    take(job.inverse_norms, job.chunks, job.key_heads, 1, context);
  }
  job.taken_tasks = context.take<uint32_t>(kGoals);
  const auto take_home = [&](Home home, int32_t heads, int32_t dim) {
    job.homes[home] =
        take_like<T>({nullptr, {}, 1, job.pieces.rows, heads, dim}, job.k.dtype, context);
  };
  if (!wanted.token_gradients) {
    if (wanted.scans[kForward] || is_cut) take_home(kForwardHome, job.value_heads, kChunk);
    if (wanted.scans[kBackward]) take_home(kBackwardHome, job.value_heads, kChunk);
    return;
  }
  job.homes[kInDq] = job.dq;
  job.homes[kInDk] = job.dk;
  job.homes[kBackwardHome] = job.dv;
  if (job.group > kHomesInKeys)
    take_home(kForwardHome, job.key_heads * (job.group - kHomesInKeys), kDim);
  for (const Direction direction : {kForward, kBackward}) {
    take(job.scans[direction].states, kept_states(job, direction), job.value_heads,
         kSlices * kSlices, context);
  }
}

template <class T>
struct Stages {
  void (*take_scratch)(Job<T>&, const Wanted&, bool is_cut, Context&);
  void (*prepare)(const Job<T>&, Context&);
  void (*scan)(const Job<T>&, Goal, Context&);
  void (*differentiate)(const Job<T>&, Context&);
  bool applies_norm;
};

template <class T>
Stages<T> choose_stages([[maybe_unused]] const Job<T>& job, [[maybe_unused]] bool hopper) {
#ifdef SEAMCHECK_HOPPER
  if (hopper && fused::serves(job)) {
    return {take_fused_scratch<T>, fused::prepare<T>, fused::scan<T>, fused::differentiate<T>,
            true};
  }
#endif
  const auto differentiate = [](const Job<T>& batch, Context& context) {
    differentiate_pairs(batch, context);
    differentiate_keys(batch, context);
  };
  return {take_portable_scratch<T>, prepare_chunks<T>, scan<T>, differentiate, false};
}

template <class T>
Job<T> batch_of(Job<T> job, int32_t first_piece) {
  Table<Piece>& pieces = job.pieces;
  pieces.host = nullptr;
  pieces.device += first_piece;
  pieces.count = std::min(pieces.count - first_piece, kPiecesPerBatch);
  pieces.rows = std::min<int64_t>(pieces.rows, int64_t{pieces.count} * pieces.most_rows());
  job.chunks = tile_count(pieces, kChunk);
  for (View* state : {&job.h0, &job.ht, &job.dht, &job.dh0}) {
    if (state->present()) state->data = state->at<float>(0, first_piece, 0);
  }
  return job;
}

// Returns whether pieces may be cut.
template <class T>
bool plan_segments(Job<T>& job, bool is_single, Context& context) {
  Table<Piece>& pieces = job.pieces;
  const int32_t chunks = ceil_div(pieces.rows, kChunk);
  const int64_t steps = int64_t{chunks} * job.value_heads * job.value_slices;
  const int64_t even_share =
      kChunk * std::max(ceil_div(steps, kBusyBlocks), kFewestChunksInSegment);
  const int32_t rows = segment_rows_for(pieces.most_rows(), std::min<int64_t>(even_share, kUncut));
  const int32_t count = pieces.rows / rows + pieces.count;
  job.most_segments =
      Segments{rows, count, count, ceil_div(std::min(pieces.most_rows(), rows), kChunk), chunks};
  if (!is_single) {
    auto* schedule = context.take<Schedule>(1);
    make_schedule(pieces, rows, schedule, context);
    job.schedule = schedule;
    pieces.device = schedule->pieces;
  }
  return rows != kUncut;
}

template <class T>
void run_batch(Job<T> job, bool is_single, const Stages<T>& stages, const Wanted& wanted,
               Context& context) {
  const Context::Scope scope(context);
  const bool is_cut = plan_segments(job, is_single, context);
  take_common_scratch(job, wanted, is_cut, context);
  stages.take_scratch(job, wanted, is_cut, context);
  stages.prepare(job, context);
  if constexpr (std::is_same_v<T, fp16>) {
    for (const Direction direction : {kForward, kBackward}) {
      if (wanted.scans[direction]) choose_gains(job, direction, context);
    }
  }
  if (is_cut) {
    stages.scan(job, Goal::summaries, context);
    chain_segments(job, context);
  }
  stages.scan(job, job.o.present() ? Goal::outputs : Goal::states, context);
  if (wanted.token_gradients) stages.differentiate(job, context);
}

template <class T>
void set_sizes(Job<T>& job) {
  job.key_heads = job.k.heads;
  job.value_heads = job.g.heads;
  job.group = job.value_heads / job.key_heads;
  job.key_dim = job.k.dim;
  job.value_dim = std::max(
      {job.v.dim, job.o.dim, job.d_o.dim, job.ht.dim / job.key_dim, job.dh0.dim / job.key_dim});
  if (job.key_dim % 8 != 0 || job.value_dim % 8 != 0) {
    throw Unsupported("the CUDA kernels serve head sizes that are multiples of 8");
  }
  job.key_slices = ceil_div(job.key_dim, kSlice);
  job.value_slices = ceil_div(job.value_dim, kSlice);
}

// `given` is the caller's arguments, and the job gets scratch in place of what the norm changes.
template <class T>
void run(const GdnBackward& given, const View& o, const View& ht, const Wanted& wanted,
         Context& context) {
  const Context::Scope scope(context);
  Job<T> job{given, o, ht};
  set_sizes(job);
  const Stages<T> stages = choose_stages(job, wanted.hopper);
  job.given[0] = wanted.queries ? given.q : View{};
  job.given[1] = given.k;
  if (given.l2norm && !(stages.applies_norm && fused::kFolds<T>)) {
    const auto unit = [&](const View& x) {
      const View result = take_like<T>(x, x.dtype, context);
      if (!stages.applies_norm) normalize<T>(x, result, given.pieces, context);
      return result;
    };
    job.k = unit(given.k);
    if (wanted.queries) job.q = unit(given.q);
  }
  const bool projects = given.l2norm && wanted.token_gradients && !stages.applies_norm;
  if (projects) {
    job.dq = take_like<float>(given.dq, DType::fp32, context);
    job.dk = take_like<float>(given.dk, DType::fp32, context);
  }
  for (int32_t first = 0; first < given.pieces.count; first += kPiecesPerBatch) {
    run_batch(batch_of(job, first), given.pieces.count == 1, stages, wanted, context);
  }
  if (projects) {
    differentiate_norm<T>(given.q, job.dq, given.dq, given.pieces, context);
    differentiate_norm<T>(given.k, job.dk, given.dk, given.pieces, context);
  }
}

void forward(const GdnForward& arguments, bool hopper, Context& context) {
  if (arguments.pieces.count == 0 || arguments.g.heads == 0) return;
  GdnBackward inputs{arguments.q, arguments.k,    arguments.v,
                     arguments.g, arguments.beta, arguments.h0};
  inputs.pieces = arguments.pieces;
  inputs.scale = arguments.scale;
  inputs.l2norm = arguments.l2norm;
  const Wanted wanted{{true, false}, arguments.o.present(), false, hopper};
  dispatch_dtype(arguments.k.dtype, [&](auto type) {
    run<decltype(type)>(inputs, arguments.o, arguments.ht, wanted, context);
  });
}

void backward(const GdnBackward& arguments, bool hopper, Context& context) {
  if (arguments.pieces.count == 0 || arguments.g.heads == 0) return;
  const bool token_gradients = arguments.dq.present();
  const Wanted wanted{{token_gradients, true}, true, token_gradients, hopper};
  dispatch_dtype(arguments.k.dtype,
                 [&](auto type) { run<decltype(type)>(arguments, {}, {}, wanted, context); });
}

}  // namespace
}  // namespace gdn

void gdn_forward(const GdnForward& arguments, Context& context) {
  gdn::forward(arguments, false, context);
}
void gdn_backward(const GdnBackward& arguments, Context& context) {
  gdn::backward(arguments, false, context);
}
void gdn_forward_on_hopper(const GdnForward& arguments, Context& context) {
  gdn::forward(arguments, true, context);
}
void gdn_backward_on_hopper(const GdnBackward& arguments, Context& context) {
  gdn::backward(arguments, true, context);
}

}  // namespace seamcheck::optimized::cuda
