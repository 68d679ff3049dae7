// The one collective: rows go from the ranks that hold them to the ranks that want them, in a
// single batch of transfers. Gathers, halos, all-to-alls and reductions are all cases of it.
#pragma once

#include <functional>
#include <vector>

#include "optimized/parallel/rank.hpp"

namespace seamcheck::optimized::parallel {

// What a rank's view holds. Every rank can work it out for every other, so no sizes are sent.
using Holdings = std::function<Spans(int rank)>;

// `shards` must outlive the result.
Holdings holdings_of(const Shards& shards, Extent extent = Extent::real);
// Every rank holds the same `rows` rows.
Holdings replicated(int32_t rows);

enum class Delivery {
  copy,
  scatter_heads,  // Rank r is sent the r-th share of the heads.
  gather_heads,   // What rank r sends becomes the r-th share of the heads.
  sum,            // The destination, in fp32, becomes the sum of what it is sent, in rank order.
};

// One tensor's two ends on this rank. They have one type, and do not overlap.
struct Cargo {
  View from, to;
};

struct Redistribution {
  Holdings from, to;
  std::vector<Cargo> cargo;
  Delivery delivery = Delivery::copy;
};

// Every rank must call it, with the same holdings.
void redistribute(Rank& rank, const Redistribution& redistribution);

// Weights' gradients, which are sums over all ranks.
class Totals {
 public:
  explicit Totals(Rank& rank) : rank_(rank) {}

  // Where a kernel writes this rank's part of `total`. Null for an absent view.
  float* part_of(const View& total);
  void add_up();

 private:
  Rank& rank_;
  std::vector<Cargo> cargo_;
};

}  // namespace seamcheck::optimized::parallel
