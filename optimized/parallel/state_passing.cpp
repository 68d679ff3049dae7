// A piece of a sequence acts on the state as S -> M S + B, and on its gradient, going back, as
// D -> M^T D + B'. All ranks work out these terms at once. The states then go down the chain of
// ranks at one small product a hop, and each rank runs its pieces from their true states.
//
// The first piece of a chain knows its state, so only pieces in the middle need an M.
#include "optimized/parallel/state_passing.hpp"

#include <algorithm>
#include <tuple>

#include "optimized/parallel/redistribute.hpp"

namespace seamcheck::optimized::parallel {
namespace {

// What part of its sequence a piece is. In this order, those that send and those that receive are
// each a range, in both directions.
enum class Part { head, middle, end, whole };

struct Link {
  Piece piece;
  int32_t sequence = 0;
  Part part = Part::whole;
};

Part part_of(const Piece& piece) {
  const bool goes_on = piece.first_position + piece.rows < piece.length;
  if (piece.first_position == 0) return goes_on ? Part::head : Part::whole;
  return goes_on ? Part::middle : Part::end;
}

// A rank's pieces, in the order of their states. Rank 0 looks after empty sequences.
//
// Several sequences cross one edge only as batch rows, which all start on rank 0. Putting the
// longest first therefore gives the ranks on both sides the same order.
std::vector<Link> links_of(const Shards& shards, int rank) {
  std::vector<Link> links;
  int32_t sequence = 0;
  for (const Piece& piece : shards.pieces(rank)) {
    if (piece.rows > 0 || (piece.length == 0 && rank == 0)) {
      links.push_back({piece, sequence, part_of(piece)});
    }
    ++sequence;
  }
  std::ranges::sort(links, {}, [](const Link& link) {
    return std::tuple(link.part, link.part == Part::whole ? 0 : -link.piece.length, link.sequence);
  });
  return links;
}

// The states of whole sequences and of the pieces that are `part` of theirs. A state's position is
// the number of its sequence.
Spans state_spans(const std::vector<Link>& links, Part part) {
  Spans spans;
  for (int32_t i = 0; i < std::ssize(links); ++i) {
    if (links[i].part != part && links[i].part != Part::whole) continue;
    spans.push_back({.first_row = i, .rows = 1, .first_position = links[i].sequence});
  }
  return spans;
}

struct Direction {
  Part first, last;
  int step = 0;  // From a rank to the one that it sends to.
};
constexpr Direction kForward{Part::head, Part::end, 1};
constexpr Direction kBackward{Part::end, Part::head, -1};

class Chain {
 public:
  // Works out the M of the middle pieces.
  Chain(Rank& rank, const Shards& shards, const GdnForward& recurrence)
      : rank_(rank),
        shards_(shards),
        recurrence_(recurrence),
        links_(rank.once([&] { return links_of(shards, rank.number()); })),
        middle_(range(Part::middle, Part::middle)) {
    const int32_t key_dim = recurrence.k.dim;
    transitions_ = states(middle_, key_dim);
    if (middle_.count == 0) return;
    GdnForward arguments = recurrence;
    arguments.v = {};
    arguments.h0 = identities();
    arguments.ht = transitions_;
    arguments.pieces = table(middle_);
    rank.launch(&Kernels::gdn_forward, arguments);
  }

  Table<Piece> table() { return table(all()); }
  View states() const { return states(all(), recurrence_.v.dim); }

  // The state before each piece.
  View carry_forward(const View& h0) {
    return carry(kForward, h0, [&](const Table<Piece>& pieces, const View& in, const View& out) {
      GdnForward arguments = recurrence_;
      arguments.h0 = in;
      arguments.ht = out;
      arguments.pieces = pieces;
      rank_.launch(&Kernels::gdn_forward, arguments);
    });
  }

  // The gradient of the state after each piece.
  View carry_backward(GdnBackward arguments) {
    const View dht = arguments.dht;
    arguments.h0 = arguments.dq = arguments.dk = arguments.dv = arguments.dg = arguments.dbeta = {};
    return carry(kBackward, dht, [&](const Table<Piece>& pieces, const View& in, const View& out) {
      arguments.dht = in;
      arguments.dh0 = out;
      arguments.pieces = pieces;
      rank_.launch(&Kernels::gdn_backward, arguments);
    });
  }

  // Gives every rank what left the last piece of each sequence.
  void publish(const Direction& direction, const View& of_pieces, const View& of_sequences) {
    const auto held = [&](int holder) {
      return state_spans(links_of(shards_, holder), direction.last);
    };
    redistribute(rank_, {held, replicated(of_sequences.tokens), {{of_pieces, of_sequences}}});
  }

 private:
  struct Range {
    int32_t first = 0;
    int32_t count = 0;
  };

  Range all() const { return range(Part::head, Part::whole); }

  // The links of two parts and of those between them.
  Range range(Part a, Part b) const {
    const auto begin = std::ranges::lower_bound(links_, std::min(a, b), {}, &Link::part);
    const auto end = std::ranges::upper_bound(links_, std::max(a, b), {}, &Link::part);
    return {static_cast<int32_t>(begin - links_.begin()), static_cast<int32_t>(end - begin)};
  }

  static View slice(const View& view, Range range) {
    return token_slice(view, range.first, range.count);
  }

  Table<Piece> table(Range range) {
    return rank_.table(rank_.once([&] {
      Pieces pieces;
      for (int32_t i = 0; i < range.count; ++i) append(pieces, links_[range.first + i].piece);
      return pieces;
    }));
  }

  View states(Range range, int32_t columns) const {
    return rank_.scratch({.heads = recurrence_.g.heads, .dim = recurrence_.k.dim * columns}, 1,
                         range.count);
  }

  // One matrix, seen as that of every middle piece and head.
  View identities() const {
    const int32_t key_dim = recurrence_.k.dim;
    const std::vector<float>& identity = rank_.once([&] {
      std::vector<float> matrix(transitions_.dim);
      for (int32_t i = 0; i < key_dim; ++i) matrix[i * key_dim + i] = 1;
      return matrix;
    });
    View view = transitions_;
    view.data = const_cast<void*>(rank_.constants(std::as_bytes(std::span(identity))));
    view.batch_stride = view.token_stride = view.head_stride = 0;
    return view;
  }

  // Returns what enters each piece, given what enters each sequence. `run` takes the states of some
  // pieces from one of their ends to the other.
  template <class Run>
  View carry(const Direction& direction, const View& initial, const Run& run) {
    const Range senders = range(direction.first, Part::middle);
    const Range receivers = range(direction.last, Part::middle);
    const View entering = states();
    rank_.zero(initial.present() ? slice(entering, middle_) : entering);
    if (initial.present()) {
      rank_.move(initial, entering, rank_.once([&] {
        return match(replicated(initial.tokens)(0), state_spans(links_, direction.first));
      }));
    }

    const Context::Scope scope(rank_.context());
    const View leaving = states(senders, recurrence_.v.dim);
    if (senders.count > 0) run(table(senders), slice(entering, senders), leaving);
    if (receivers.count > 0) {
      const View inbox = slice(entering, receivers);
      const Transfer receive{rank_.number() - direction.step, inbox.data, bytes_of(inbox)};
      rank_.start({}, {&receive, 1});
      rank_.wait();
    }
    if (middle_.count > 0) {
      const View through = token_slice(leaving, middle_.first - senders.first, middle_.count);
      rank_.launch(&Kernels::apply_transition, {.m = transitions_,
                                                .s = slice(entering, middle_),
                                                .b = through,
                                                .out = through,
                                                .key_dim = recurrence_.k.dim,
                                                .transpose = direction.step < 0});
    }
    if (senders.count > 0) {
      const Transfer send{rank_.number() + direction.step, leaving.data, bytes_of(leaving)};
      rank_.start({&send, 1}, {});
      rank_.wait();
    }
    return entering;
  }

  Rank& rank_;
  const Shards& shards_;
  GdnForward recurrence_;
  const std::vector<Link>& links_;
  Range middle_;
  View transitions_;
};

// The arguments that advance a state and write no output.
template <class Arguments>
GdnForward recurrence_of(const Arguments& all) {
  return {.k = all.k, .v = all.v, .g = all.g, .beta = all.beta, .l2norm = all.l2norm};
}

}  // namespace

void pass_states_forward(Rank& rank, const Shards& shards, GdnForward arguments) {
  const View ht = arguments.ht;
  Chain chain(rank, shards, recurrence_of(arguments));
  arguments.h0 = chain.carry_forward(arguments.h0);
  arguments.ht = chain.states();
  arguments.pieces = chain.table();
  rank.launch(&Kernels::gdn_forward, arguments);
  chain.publish(kForward, arguments.ht, ht);
}

void pass_states_backward(Rank& rank, const Shards& shards, GdnBackward arguments) {
  const View dh0 = arguments.dh0;
  Chain chain(rank, shards, recurrence_of(arguments));
  arguments.h0 = chain.carry_forward(arguments.h0);
  arguments.dht = chain.carry_backward(arguments);
  if (dh0.present()) arguments.dh0 = chain.states();
  arguments.pieces = chain.table();
  rank.launch(&Kernels::gdn_backward, arguments);
  if (dh0.present()) chain.publish(kBackward, arguments.dh0, dh0);
}

}  // namespace seamcheck::optimized::parallel
