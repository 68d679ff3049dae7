// At step t a rank attends to the keys of the rank t places before it, while it passes them on and
// receives the next. Two buffers take turns, so it never holds more than two foreign shards. Rows
// carry their positions, so one loop serves every partition and mask.
#include "optimized/parallel/ring.hpp"

#include <array>

namespace seamcheck::optimized::parallel {
namespace {

// Keys and values, or their gradients.
struct Pair {
  View k, v;

  Pair first_rows(int32_t rows) const { return {token_slice(k, 0, rows), token_slice(v, 0, rows)}; }
};

class Ring {
 public:
  // Packs the rank's own real rows as the shard of step 0.
  Ring(Rank& rank, const Pair& own)
      : rank_(rank),
        shards_(rank.shards(Axis::key)),
        buffers_{buffer(own, own.k.dtype), buffer(own, own.k.dtype)},
        pieces_(packed_pieces(0)) {
    move(own, buffers_[0],
         rank.once([&] { return match(shards_.spans(rank.number()), spans_of(*pieces_)); }));
  }

  // With room for any rank's shard.
  Pair buffer(Pair like, DType dtype) const {
    like.k.dtype = like.v.dtype = dtype;
    const int32_t rows = shards_.batch() * shards_.tokens();
    return {rank_.scratch(like.k, 1, rows), rank_.scratch(like.v, 1, rows)};
  }

  // After the last step the shard is the rank's own again, but is not sent.
  bool done() const { return step_ == rank_.ranks(); }
  int step() const { return step_; }
  const Pieces& pieces() const { return *pieces_; }
  int32_t rows() const { return rows_of(*pieces_); }
  Pair shard() const { return buffers_[step_ % 2].first_rows(rows()); }

  // Adds to the next batch: `out` goes to the next rank, and `in` comes from the one before.
  void pass(const Pair& out, const Pair& in) {
    const int next = (rank_.number() + 1) % rank_.ranks();
    const int previous = (rank_.number() + rank_.ranks() - 1) % rank_.ranks();
    for (const View& view : {out.k, out.v}) sends_.push_back({next, view.data, bytes_of(view)});
    for (const View& view : {in.k, in.v})
      receives_.push_back({previous, view.data, bytes_of(view)});
  }

  void start() {
    next_pieces_ = packed_pieces(step_ + 1);
    if (step_ + 1 < rank_.ranks()) {
      pass(shard(), buffers_[(step_ + 1) % 2].first_rows(rows_of(*next_pieces_)));
    }
    rank_.start(sends_, receives_);
  }

  void wait() {
    rank_.wait();
    sends_.clear();
    receives_.clear();
  }

  void advance() {
    pieces_ = next_pieces_;
    ++step_;
  }

  // Once done(), puts packed rows back where the rank's shard has them.
  void unpack(const Pair& packed, const Pair& own) {
    move(packed, own,
         rank_.once([&] { return match(spans_of(*pieces_), shards_.spans(rank_.number())); }));
  }

 private:
  const Pieces* packed_pieces(int step) const {
    return &rank_.once([&] {
      Pieces pieces = shards_.pieces((rank_.number() + 2 * rank_.ranks() - step) % rank_.ranks());
      for (Piece& piece : pieces) {
        piece.batch = 0;
        piece.first_row = piece.offset;
      }
      return pieces;
    });
  }

  void move(const Pair& from, const Pair& to, const RowRuns& runs) {
    const Table<RowRun> table = rank_.table(runs);
    rank_.move({from.k, to.k, table});
    rank_.move({from.v, to.v, table});
  }

  Rank& rank_;
  const Shards& shards_;
  std::array<Pair, 2> buffers_;
  const Pieces* pieces_;
  const Pieces* next_pieces_ = nullptr;
  int step_ = 0;
  std::vector<Transfer> sends_, receives_;
};

void round_real_rows(Rank& rank, const View& wide, const View& result) {
  const auto spans = [&] { return rank.shards().spans(rank.number()); };
  rank.move(wide, result, rank.once([&] { return match(spans(), spans()); }));
}

}  // namespace

void ring_forward(Rank& rank, const AttentionForward& own) {
  AttentionForward arguments = own;
  arguments.o = rank.scratch(own.o, DType::fp32);
  for (Ring ring(rank, {own.k, own.v}); !ring.done(); ring.advance()) {
    arguments.k = ring.shard().k;
    arguments.v = ring.shard().v;
    arguments.keys = rank.table(ring.pieces());
    arguments.merge = ring.step() > 0;
    if (arguments.merge) arguments.sinks = nullptr;  // They are in the first step's result.
    ring.start();
    rank.launch(&Kernels::attention_forward, arguments);
    ring.wait();
  }
  round_real_rows(rank, arguments.o, own.o);
}

// The running sums of dk and dv follow their shard one step behind, so that they too travel while
// the kernel runs. One further step brings them home.
void ring_backward(Rank& rank, const AttentionBackward& own) {
  AttentionBackward arguments = own;
  arguments.dq = rank.scratch(own.dq, DType::fp32);
  arguments.add = true;
  rank.zero(arguments.dq);

  Ring ring(rank, {own.k, own.v});
  const Pair gradients{own.dk, own.dv};
  const std::array sums{ring.buffer(gradients, DType::fp32), ring.buffer(gradients, DType::fp32)};
  const Pair inbox = ring.buffer(gradients, DType::fp32);
  Pair finished;
  for (; !ring.done(); ring.advance()) {
    const Pair sum = sums[ring.step() % 2].first_rows(ring.rows());
    const Pair earlier = inbox.first_rows(ring.rows());
    arguments.k = ring.shard().k;
    arguments.v = ring.shard().v;
    arguments.dk = sum.k;
    arguments.dv = sum.v;
    arguments.keys = rank.table(ring.pieces());
    if (ring.step() > 0) ring.pass(finished, earlier);
    ring.start();
    rank.zero(sum.k);
    rank.zero(sum.v);
    rank.launch(&Kernels::attention_backward, arguments);
    ring.wait();
    if (ring.step() > 0) {
      rank.add(earlier.k, sum.k);
      rank.add(earlier.v, sum.v);
    }
    finished = sum;
  }
  ring.pass(finished, inbox.first_rows(ring.rows()));
  ring.start();
  round_real_rows(rank, arguments.dq, own.dq);
  ring.wait();
  ring.unpack(inbox, gradients);
}

}  // namespace seamcheck::optimized::parallel
