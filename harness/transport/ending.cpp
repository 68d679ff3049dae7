#include "harness/transport/ending.hpp"

#include <fmt/core.h>

#include "core/error.hpp"

namespace seamcheck::transport {

std::string Ending::blame(int rank) const {
  if (kind == Kind::failed) return fmt::format("rank {} failed: {}", rank, reason);
  return fmt::format("rank {} {} the case, but not every rank did: {}", rank,
                     kind == Kind::refused ? "refused" : "declined", reason);
}

Ending ending_of(const std::function<void()>& work) {
  try {
    work();
    return {};
  } catch (const InvalidInput& error) {
    return {Ending::Kind::refused, error.what()};
  } catch (const Unsupported& error) {
    return {Ending::Kind::unsupported, error.what()};
  } catch (const std::exception& error) {
    return {Ending::Kind::failed, error.what()};
  } catch (...) {
    return {Ending::Kind::failed, "it threw something that is not a std::exception"};
  }
}

void throw_if_unanimous(std::span<const Ending> endings) {
  if (endings.empty()) return;
  const Ending& first = endings.front();
  for (const Ending& ending : endings) {
    if (ending.kind != first.kind) return;
  }
  if (first.kind == Ending::Kind::refused) throw InvalidInput(first.reason);
  if (first.kind == Ending::Kind::unsupported) throw Unsupported(first.reason);
}

}  // namespace seamcheck::transport
