// Most schemes deal the tokens out anew, run a local kernel and send its results home:
//
//     Arrangement work(rank, Deal::by_head);
//     const Arguments arguments{.x = work.input(x), .y = work.output(y), .pieces = work.table()};
//     work.fetch();
//     rank.launch(kernel, arguments);
//     work.deliver();
//
// Where the shards already lie as they should, as with one rank, nothing is copied.
#pragma once

#include <vector>

#include "optimized/parallel/redistribute.hpp"

namespace seamcheck::optimized::parallel {

enum class Deal {
  in_place,
  gathered,    // Each rank has every token. Outputs are partial sums, in fp32.
  by_head,     // Each rank has every token, and its share of the heads.
  contiguous,  // Each rank has consecutive tokens, which follow those of the rank before.
};

class Arrangement {
 public:
  Arrangement(Rank& rank, Deal deal, Axis axis = Axis::query);

  // How the views below hold the tokens.
  const Shards& shards() const { return dealt_ != nullptr ? *dealt_ : home_; }
  Table<Piece> table() const;

  // Each takes a view of the caller's shard, and gives the view that stands for it. An absent input
  // stays absent.
  View input(const View& shard);
  View output(const View& shard);

  void fetch();
  void deliver();

 private:
  View stand_in(const View& shard) const;

  Rank& rank_;
  Deal deal_;
  const Shards& home_;
  Axis axis_;
  const Shards* dealt_ = nullptr;
  std::vector<Cargo> inputs_, outputs_;
};

}  // namespace seamcheck::optimized::parallel
