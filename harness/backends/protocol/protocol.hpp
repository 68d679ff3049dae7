// The messages between the judge and a worker, as docs/reference/worker-protocol.md describes them.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "core/executor.hpp"

namespace seamcheck::backends {

inline constexpr int kSocketDescriptor = 3;
inline constexpr int kArenaDescriptor = 4;
// How long past a request's time limit the judge waits, so that the worker can name a late rank.
inline constexpr double kGraceSeconds = 5;

struct Greeting {
  BackendInfo info;
  std::optional<std::string> failure;  // Why the backend cannot start.
};

struct Order {
  bool run = false;  // Or only ask for support.
  std::size_t arena_bytes = 0;
  int threads = 1;
  double timeout_seconds = 0;
};

struct Request {
  Order order;
  Job job;
};

struct Reply {
  Outcome outcome;
  bool restart = false;
  std::optional<int> crashed_rank;  // If set, this is a last word and no reply.
};

inline Outcome error_outcome(std::string message) {
  return {.kind = Outcome::Kind::error, .message = std::move(message)};
}

Outcome too_many_ranks(const Job& job, const BackendInfo& info);

bool fits(const Job& job, std::size_t arena_bytes);

// `seconds` is the limit for a small job; one with more data gets more.
double time_limit(const Job& job, double seconds);

// Each gives one line, without its end.
std::string encode(const Greeting& greeting);
std::string encode(const Order& order, const Job& job);
std::string encode(const Reply& reply);

// These throw a std::exception if the line is not such a message.
Greeting decode_greeting(const std::string& line);
Request decode_request(const std::string& line);
Reply decode_reply(const std::string& line);

}  // namespace seamcheck::backends
