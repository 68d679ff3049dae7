// What a scheme works with on one rank: tables, scratch memory, kernels and peers.
//
// While the context is sizing, the same code runs but nothing is sent or computed. A plan sizes
// each pass when it is made, and that is when the work inside once() is done.
#pragma once

#include <any>
#include <array>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "core/signature.hpp"
#include "optimized/kernels.hpp"
#include "optimized/ops.hpp"
#include "optimized/parallel/shards.hpp"
#include "optimized/parallel/views.hpp"

namespace seamcheck::optimized::parallel {

// One element of `dtype`, as MoveRows takes a fill.
uint64_t bits_of(DType dtype, double value);

// Moves each row of a view to the same place in another, or fills it.
RowRuns all_rows(const View& view, int32_t from_row = 0);

// What a plan keeps for its runs.
struct Setup {
  Kernels kernels;
  int rank = 0;
  Sharding sharding;
  Scheme scheme = Scheme::automatic;
  std::vector<Shards> shards;  // Of the queries, and of the keys if they have their own layout.
  std::vector<ReadOffsets> bounds;              // Likewise, if the offsets are read on the device.
  std::array<std::deque<std::any>, 2> results;  // Of once(), by Pass.
  std::vector<std::byte> tables;                // All that the kernels read of those.

  std::size_t layout_of(Axis axis) const { return axis == Axis::key ? shards.size() - 1 : 0; }
};

class Rank {
 public:
  Rank(Setup& setup, Pass pass, const Run& run, Context& context)
      : setup_(setup),
        results_(setup.results[static_cast<int>(pass)]),
        run_(run),
        context_(context) {}

  Context& context() const { return context_; }
  int number() const { return setup_.rank; }
  int ranks() const { return setup_.sharding.ranks(); }
  Partition partition() const { return setup_.sharding.partition; }
  Scheme scheme() const { return setup_.scheme; }

  // If so there is one rank, and shards() has the tensors' shapes but not the pack's lengths.
  bool reads_offsets() const { return !setup_.bounds.empty(); }
  const Shards& shards(Axis axis = Axis::query) const {
    return setup_.shards[setup_.layout_of(axis)];
  }

  // For all host work that grows with the pack. Every run must make the same calls in the same
  // order, whatever its strides, and `make` may make none.
  template <class Make>
  const auto& once(const Make& make) {
    if (next_ == results_.size()) results_.emplace_back(make());
    return std::any_cast<const decltype(make())&>(results_[next_++]);
  }
  // These take what once() has kept, and give it as the kernels see it. Pieces have their offsets.
  const void* constants(std::span<const std::byte> kept);
  Table<Piece> table(const Pieces& kept);
  Table<RowRun> table(const RowRuns& kept);

  // Starts a pass: finds the rank's pieces of a layout, and fills the padding of its outputs.
  void read_layout(std::size_t layout, std::span<const ReadOffsets::Padded> outputs);
  const Table<Piece>& pieces(Axis axis = Axis::query) const {
    return pieces_[setup_.layout_of(axis)];
  }
  // Each sequence's rows in a block tensor. It lasts as long as the context's scope.
  Table<Piece> blocks(int32_t block_size, int32_t most_rows = INT32_MAX);
  // Of whole sequences, by the offsets on the device.
  void roll(MoveRows arguments, int64_t shift, Extent extent);

  // Null for an absent view.
  template <class Element = float>
  Element* weights(const View& view) const {
    if (!view.present()) return nullptr;
    // Kernels tell an optional weight by its pointer, also while they are sized without data.
    return context_.sizing() ? context_.take<Element>(0) : static_cast<Element*>(view.data);
  }
  // Dense and uninitialised, with the sizes of `like`.
  View scratch(View like) const;
  View scratch(View like, DType dtype) const;
  View scratch(View like, int32_t batch, int32_t tokens) const;

  template <class Arguments>
  void launch(Kernel<Arguments> Kernels::*kernel, const Arguments& arguments) const {
    (setup_.kernels.*kernel)(arguments, context_);
  }
  // Launches nothing if there are no rows.
  void move(const MoveRows& arguments) const;
  void move(const View& from, const View& to, const RowRuns& kept) {
    move({from, to, table(kept)});
  }
  // Of whole views.
  void copy(const View& from, const View& to, bool add = false);
  void add(const View& from, const View& to) { copy(from, to, true); }
  void fill(const View& view, uint64_t bits);
  void zero(const View& view) { fill(view, 0); }

  void start(std::span<const Transfer> sends, std::span<const Transfer> receives) const;
  void wait() const;

 private:
  ReadOffsets offsets(std::size_t layout) const;
  Table<Piece> read_pieces(ReadOffsets arguments);

  Setup& setup_;
  std::deque<std::any>& results_;
  std::size_t next_ = 0;
  const Run& run_;
  Context& context_;
  std::array<Table<Piece>, 2> pieces_;
};

}  // namespace seamcheck::optimized::parallel
