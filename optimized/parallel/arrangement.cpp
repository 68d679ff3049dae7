#include "optimized/parallel/arrangement.hpp"

namespace seamcheck::optimized::parallel {

Arrangement::Arrangement(Rank& rank, Deal deal, Axis axis)
    : rank_(rank), deal_(deal), home_(rank.shards(axis)), axis_(axis) {
  if (rank.ranks() == 1 || deal == Deal::in_place) return;
  if (deal == Deal::contiguous && home_.is_contiguous()) return;
  dealt_ = &rank.once([&] { return home_.packed(deal == Deal::contiguous ? rank.ranks() : 1); });
}

Table<Piece> Arrangement::table() const {
  if (dealt_ == nullptr) return rank_.pieces(axis_);
  return rank_.table(rank_.once([&] { return dealt_->pieces(rank_.number()); }));
}

View Arrangement::stand_in(const View& shard) const {
  const View like = deal_ == Deal::by_head ? head_share(shard, 0, rank_.ranks()) : shard;
  return rank_.scratch(like, 1, shards().tokens());
}

View Arrangement::input(const View& shard) {
  if (dealt_ == nullptr || !shard.present()) return shard;
  inputs_.push_back({shard, stand_in(shard)});
  return inputs_.back().to;
}

View Arrangement::output(const View& shard) {
  if (dealt_ == nullptr) return shard;
  View like = shard;
  if (deal_ == Deal::gathered) like.dtype = DType::fp32;
  outputs_.push_back({stand_in(like), shard});
  return outputs_.back().from;
}

void Arrangement::fetch() {
  redistribute(rank_, {holdings_of(home_), holdings_of(shards()), inputs_,
                       deal_ == Deal::by_head ? Delivery::scatter_heads : Delivery::copy});
}

void Arrangement::deliver() {
  Redistribution way_home{holdings_of(shards()), holdings_of(home_), outputs_,
                          deal_ == Deal::by_head ? Delivery::gather_heads : Delivery::copy};
  if (deal_ != Deal::gathered) {
    redistribute(rank_, way_home);
    return;
  }
  // Sums stay in fp32 until they are complete. Their padding is 0, as a gradient's should be.
  const Context::Scope scope(rank_.context());
  way_home.delivery = Delivery::sum;
  for (Cargo& cargo : way_home.cargo) cargo.to = rank_.scratch(cargo.to, DType::fp32);
  redistribute(rank_, way_home);
  for (std::size_t i = 0; i < outputs_.size(); ++i)
    rank_.copy(way_home.cargo[i].to, outputs_[i].to);
}

}  // namespace seamcheck::optimized::parallel
