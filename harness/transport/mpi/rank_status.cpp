#include "harness/transport/mpi/rank_status.hpp"

#include <vector>

#include "harness/transport/batch.hpp"

namespace seamcheck::transport {

// Three digits, the outcome's message, a zero byte, and the failure.
std::string RankStatus::encode() const {
  const auto digit = [](auto value) { return static_cast<char>('0' + static_cast<int>(value)); };
  return std::string{digit(state), digit(launched), digit(outcome.kind)} + outcome.message + '\0' +
         failure;
}

RankStatus RankStatus::decode(const std::string& bytes) {
  const std::size_t divide = bytes.find('\0');
  return {.state = static_cast<State>(bytes.at(0) - '0'),
          .launched = bytes.at(1) == '1',
          .outcome = {.kind = static_cast<Outcome::Kind>(bytes.at(2) - '0'),
                      .message = bytes.substr(3, divide - 3)},
          .failure = bytes.substr(divide + 1)};
}

void throw_on_failure(std::span<const std::optional<RankStatus>> statuses, int ranks,
                      double seconds) {
  std::vector<Outcome> outcomes;
  std::vector<int> late;
  std::string fault;
  std::string blocked;
  for (int rank = 0; rank < static_cast<int>(statuses.size()); ++rank) {
    const RankStatus status = statuses[rank].value_or(RankStatus{.state = RankStatus::State::late});
    if (rank < ranks) outcomes.push_back(status.outcome);
    if (status.state == RankStatus::State::late) late.push_back(rank);
    if (status.state == RankStatus::State::at_fault && fault.empty()) fault = status.failure;
    if (status.state == RankStatus::State::waiting && blocked.empty()) blocked = status.failure;
  }
  if (late.empty()) throw_if_unanimous(outcomes);
  if (!fault.empty()) throw CommunicationError(fault);
  if (!late.empty()) throw CommunicationError(no_answer(late, seconds));
  if (!blocked.empty()) throw CommunicationError(blocked);
}

}  // namespace seamcheck::transport
