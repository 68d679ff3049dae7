#include "harness/transport/outcome.hpp"

#include <fmt/core.h>

#include "core/error.hpp"

namespace seamcheck::transport {

std::string blame(int rank, const Outcome& outcome) {
  if (outcome.kind == Outcome::Kind::error)
    return fmt::format("rank {} failed: {}", rank, outcome.message);
  return fmt::format("rank {} {} the case, but not every rank did: {}", rank,
                     outcome.kind == Outcome::Kind::refused ? "refused" : "declined",
                     outcome.message);
}

Outcome outcome_of(const std::function<void()>& work) {
  try {
    work();
    return {};
  } catch (const InvalidInput& error) {
    return {.kind = Outcome::Kind::refused, .message = error.what()};
  } catch (const Unsupported& error) {
    return {.kind = Outcome::Kind::unsupported, .message = error.what()};
  } catch (const std::exception& error) {
    return {.kind = Outcome::Kind::error, .message = error.what()};
  } catch (...) {
    return {.kind = Outcome::Kind::error,
            .message = "it threw something that is not a std::exception"};
  }
}

void throw_if_unanimous(std::span<const Outcome> outcomes) {
  if (outcomes.empty()) return;
  const Outcome& first = outcomes.front();
  for (const Outcome& outcome : outcomes) {
    if (outcome.kind != first.kind) return;
  }
  if (first.kind == Outcome::Kind::refused) throw InvalidInput(first.message);
  if (first.kind == Outcome::Kind::unsupported) throw Unsupported(first.message);
}

}  // namespace seamcheck::transport
