// What a scheme works with on one rank: its tensors, scratch memory, kernels and peers.
//
// While the context is sizing, the same code runs but nothing is uploaded, sent or computed.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/backend.hpp"
#include "optimized/kernels.hpp"
#include "optimized/parallel/shards.hpp"
#include "optimized/parallel/views.hpp"

namespace seamcheck::optimized::parallel {

// One element of `dtype`, as MoveRows takes a fill.
uint64_t bits_of(DType dtype, double value);

class Rank {
 public:
  Rank(const Kernels& kernels, const Call& call, Context& context);

  const Problem& problem() const { return call_.problem; }
  Context& context() const { return context_; }
  int number() const { return call_.rank; }
  int ranks() const { return problem().sharding.ranks(); }
  const Shards& shards(Axis axis = Axis::query) const {
    return axis == Axis::key ? key_shards_ : query_shards_;
  }

  // The call's tensors. These throw InvalidInput if one is missing.
  const TensorRef& tensor(const std::string& name) const;
  View view(const std::string& name) const { return token_view(tensor(name), format()); }
  View scalars(const std::string& name) const { return as_scalars(view(name)); }
  // These are null or absent for an optional tensor that the problem does not have.
  float* weights(const std::string& name) const;
  View states(const std::string& name) const;

  // Whether the problem has this input or output.
  bool has(const std::string& name) const;
  // From now on the name stands for a dense tensor in scratch memory, which is returned.
  TensorRef replace_with_dense(const std::string& name);

  // Dense and uninitialised, with the sizes of `like`.
  View scratch(View like) const;
  View scratch(View like, DType dtype) const;
  View scratch(View like, int32_t batch, int32_t tokens) const;

  void upload(void* to, const void* from, std::size_t bytes) const;
  // A table lasts as long as the scope of the context in which it was made.
  Table<Piece> table(Pieces pieces);
  Table<RowRun> table(const RowRuns& runs);
  // Keeps no copy, so the pieces must have their offsets, and outlast the launches that read them.
  Table<Piece> borrowed_table(const Pieces& pieces) const;

  template <class Arguments>
  void launch(Kernel<Arguments> Kernels::*kernel, const Arguments& arguments) const {
    (kernels_.*kernel)(arguments, context_);
  }
  // Launches nothing if there are no rows.
  void move(const MoveRows& arguments) const;
  void move(const View& from, const View& to, const RowRuns& runs);
  // Of whole views.
  void copy(const View& from, const View& to);
  void add(const View& from, const View& to);
  void zero(const View& view);

  void start(std::span<const Transfer> sends, std::span<const Transfer> receives) const;
  void wait() const;

 private:
  Format format() const { return problem().layout.format; }
  template <class Entry>
  Table<Entry> uploaded(const std::vector<Entry>& entries) const;

  const Kernels& kernels_;
  const Call& call_;
  Context& context_;
  Shards query_shards_;
  Shards key_shards_;
  std::map<std::string, TensorRef> replaced_;
  // The host side of tables.
  std::list<Pieces> pieces_;
  std::list<std::vector<RowRun>> runs_;
};

}  // namespace seamcheck::optimized::parallel
