#include "optimized/parallel/redistribute.hpp"

#include <algorithm>
#include <optional>

namespace seamcheck::optimized::parallel {
namespace {

// From this size on, a transfer of its own costs a run less than a pass through a message buffer.
constexpr std::size_t kLongRunBytes = std::size_t{4} << 20;

// What one message of a peer contributes: for each cargo, a view and the way from it to the
// destination. The view is absent if the rows arrive in their place.
struct Arrival {
  int peer = 0;
  std::vector<View> sources;
  Table<RowRun> runs;
};

// The rows as they lie in `view`, if that is without gaps, so that they need no packing.
std::optional<View> as_message(const View& view, int32_t batch, int32_t row, int32_t step,
                               int32_t rows) {
  const View dense = densely(view);
  if (step != 1 || view.token_stride != dense.token_stride) return std::nullopt;
  if (view.head_stride != dense.head_stride) return std::nullopt;
  return token_slice(batch_row(view, batch), row, rows);
}

// The rows of the messages to and from one peer, each as it lies in its message.
struct Route {
  std::vector<RowRuns> sends, receives;
  bool sends_again = false;  // What the last peer was sent, as in a gather. It is packed once.
};

class Exchange {
 public:
  Exchange(Rank& rank, const Redistribution& plan) : rank_(rank), plan_(plan) {}

  void run() {
    const std::vector<Route>& routes = rank_.once([&] { return find_routes(); });
    std::vector<Arrival> arrivals;
    for (int peer = 0; peer < rank_.ranks(); ++peer) {
      if (peer == rank_.number()) {
        arrivals.push_back(own_rows(routes[peer].receives[0]));
        continue;
      }
      pack_for(peer, routes[peer]);
      for (const RowRuns& message : routes[peer].receives)
        arrivals.push_back(expect_from(peer, message));
    }
    rank_.start(sends_, receives_);
    // A rank's own rows move while the others travel, unless the order of a sum is at stake.
    const bool is_sum = plan_.delivery == Delivery::sum;
    if (is_sum) {
      for (const Cargo& cargo : plan_.cargo) rank_.zero(cargo.to);
    } else {
      unpack(*std::ranges::find(arrivals, rank_.number(), &Arrival::peer));
    }
    rank_.wait();
    for (const Arrival& arrival : arrivals) {
      if (is_sum || arrival.peer != rank_.number()) unpack(arrival);
    }
  }

 private:
  View source_for(int peer, const Cargo& cargo) const {
    const bool splits = plan_.delivery == Delivery::scatter_heads;
    return splits ? head_share(cargo.from, peer, rank_.ranks()) : cargo.from;
  }

  View destination_for(int peer, const Cargo& cargo) const {
    const bool splits = plan_.delivery == Delivery::gather_heads;
    return splits ? head_share(cargo.to, peer, rank_.ranks()) : cargo.to;
  }

  // One for the whole route, or one for each of its runs if they are long. Both ends cut it alike.
  std::vector<RowRuns> messages_of(RowRuns route) const {
    if (route.rows() == 0) return {};
    std::size_t bytes = 0;
    for (const Cargo& cargo : plan_.cargo) {
      bytes += bytes_of(token_slice(batch_row(source_for(0, cargo), 0), 0, route.rows()));
    }
    const bool is_cut = bytes >= kLongRunBytes * route.runs().size() * plan_.cargo.size();
    std::vector<RowRuns> messages;
    if (!is_cut) {
      messages.push_back(std::move(route));
      return messages;
    }
    for (const RowRun& run : route.runs()) messages.emplace_back().add(run);
    return messages;
  }

  std::vector<Route> find_routes() const {
    const Spans held = plan_.from(rank_.number());
    const Spans wanted = plan_.to(rank_.number());
    std::vector<Route> routes(rank_.ranks());
    const std::vector<RowRuns>* last = nullptr;
    for (int peer = 0; peer < rank_.ranks(); ++peer) {
      Route& route = routes[peer];
      if (peer == rank_.number()) {
        route.receives.push_back(match(held, wanted));
        continue;
      }
      route.receives = messages_of(match(plan_.from(peer), wanted));
      for (RowRuns& message : route.receives) message = message.out_of_message();
      route.sends = messages_of(match(held, plan_.to(peer)));
      for (RowRuns& message : route.sends) message = message.into_message();
      if (route.sends.empty()) continue;
      route.sends_again =
          plan_.delivery != Delivery::scatter_heads && last != nullptr && *last == route.sends;
      last = &route.sends;
    }
    return routes;
  }

  View pack(const View& source, const Table<RowRun>& runs) {
    const RowRun& run = runs.host[0];
    const auto in_place = as_message(source, run.from_batch, run.from_row, run.from_step, run.rows);
    if (runs.count == 1 && in_place) return *in_place;
    const View message = rank_.scratch(source, 1, runs.rows);
    rank_.move({.from = source, .to = message, .runs = runs});
    return message;
  }

  void pack_for(int peer, const Route& route) {
    if (route.sends.empty()) return;
    if (!route.sends_again) {
      packed_.clear();
      for (const RowRuns& message : route.sends) {
        const Table<RowRun> table = rank_.table(message);
        for (const Cargo& cargo : plan_.cargo)
          packed_.push_back(pack(source_for(peer, cargo), table));
      }
    }
    for (const View& message : packed_) sends_.push_back({peer, message.data, bytes_of(message)});
  }

  Arrival own_rows(const RowRuns& runs) {
    Arrival arrival{.peer = rank_.number(), .runs = rank_.table(runs)};
    for (const Cargo& cargo : plan_.cargo) {
      arrival.sources.push_back(source_for(rank_.number(), cargo));
    }
    return arrival;
  }

  Arrival expect_from(int peer, const RowRuns& runs) {
    Arrival arrival{.peer = peer, .runs = rank_.table(runs)};
    const RowRun& run = arrival.runs.host[0];
    for (const Cargo& cargo : plan_.cargo) {
      const View destination = destination_for(peer, cargo);
      const auto in_place =
          as_message(destination, run.to_batch, run.to_row, run.to_step, run.rows);
      const bool direct = arrival.runs.count == 1 && in_place && plan_.delivery != Delivery::sum;
      const View message =
          direct ? *in_place : rank_.scratch(source_for(peer, cargo), 1, arrival.runs.rows);
      receives_.push_back({peer, message.data, bytes_of(message)});
      arrival.sources.push_back(direct ? View{} : message);
    }
    return arrival;
  }

  void unpack(const Arrival& arrival) {
    for (std::size_t i = 0; i < arrival.sources.size(); ++i) {
      if (!arrival.sources[i].present()) continue;
      rank_.move({.from = arrival.sources[i],
                  .to = destination_for(arrival.peer, plan_.cargo[i]),
                  .runs = arrival.runs,
                  .add = plan_.delivery == Delivery::sum});
    }
  }

  Rank& rank_;
  const Redistribution& plan_;
  std::vector<Transfer> sends_, receives_;
  std::vector<View> packed_;
};

}  // namespace

Holdings holdings_of(const Shards& shards, Extent extent) {
  return [&shards, extent](int rank) { return shards.spans(rank, extent); };
}

Holdings replicated(int32_t rows) {
  return [rows](int /*rank*/) { return rows > 0 ? Spans{{.rows = rows}} : Spans{}; };
}

void redistribute(Rank& rank, const Redistribution& redistribution) {
  if (redistribution.cargo.empty()) return;
  const Context::Scope scope(rank.context());
  Exchange(rank, redistribution).run();
}

float* Totals::part_of(const View& total) {
  if (!total.present() || rank_.ranks() == 1) return rank_.weights(total);
  cargo_.push_back({rank_.scratch(total), total});
  return static_cast<float*>(cargo_.back().from.data);
}

void Totals::add_up() {
  redistribute(rank_, {replicated(1), replicated(1), cargo_, Delivery::sum});
}

}  // namespace seamcheck::optimized::parallel
