// Where each token lies. A tensor with token axes has three arrangements:
//
//   packed  [tokens, ...]: the real tokens, sequence after sequence. References work on this. For
//           ops that move rows it also holds each sequence's padding, and the tail comes last.
//   whole   as the format lays it out, padding included.
//   shard   one rank's part of the whole.
//
// This is the reference for `partition`: a row at a time, straight from the definition.
#pragma once

#include <cstdint>
#include <vector>

#include "core/problem.hpp"

namespace seamcheck::reference {

struct RowOrigin {
  int64_t sequence = 0;  // The tail counts as one more sequence.
  int64_t position = 0;
  bool real = false;
  int64_t packed = -1;  // Its row in the packed tensor, if it has one.
  int rank = 0;
  int64_t local_row = 0;  // Its row in that rank's shard, counted in memory order.
};

// Rows count in memory order: b * S + s under bshd, s * B + b under sbhd. Lengths that break the
// sharding's rule give unequal shards, so that an invalid case can still be handed to a backend.
class Placement {
 public:
  Placement(const Layout& layout, const Sharding& sharding, bool packs_padding = false);
  // For a tensor with token axes.
  Placement(const Problem& problem, const TensorSpec& spec);

  const std::vector<RowOrigin>& origins() const { return origins_; }  // By whole row.
  const std::vector<int64_t>& shard_rows(int rank) const { return shard_rows_[rank]; }
  const std::vector<int64_t>& packed_rows() const { return packed_rows_; }

  // The leading axes.
  Shape whole_axes() const;
  Shape shard_axes(int rank) const;

  // Each keeps the element type and the trailing axes. A result may share its argument's elements.
  Tensor pack(const Tensor& whole) const;
  Tensor unpack(const Tensor& packed, double padding) const;
  Tensor shard(const Tensor& whole, int rank) const;
  Tensor gather(const std::vector<Tensor>& shards) const;

 private:
  Shape axes(int64_t rows) const;

  Format format_;
  int64_t batch_;
  std::vector<RowOrigin> origins_;
  std::vector<std::vector<int64_t>> shard_rows_;
  std::vector<int64_t> packed_rows_;
};

// The shape that a reference takes or gives.
Shape packed_shape(const Problem& problem, const TensorSpec& spec);

// Packs the tensors that have token axes, and passes the others on.
TensorMap pack(const Problem& problem, const TensorMap& whole);

}  // namespace seamcheck::reference
