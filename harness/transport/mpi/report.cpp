#include "harness/transport/mpi/report.hpp"

#include <vector>

#include "harness/transport/batch.hpp"

namespace seamcheck::transport {

// Three digits, the ending's reason, a zero byte, and the failure.
std::string Report::encode() const {
  const auto digit = [](auto value) { return static_cast<char>('0' + static_cast<int>(value)); };
  return std::string{digit(state), digit(launched), digit(ending.kind)} + ending.reason + '\0' +
         failure;
}

Report Report::decode(const std::string& bytes) {
  const std::size_t divide = bytes.find('\0');
  return {.state = static_cast<State>(bytes.at(0) - '0'),
          .launched = bytes.at(1) == '1',
          .ending = {static_cast<Ending::Kind>(bytes.at(2) - '0'), bytes.substr(3, divide - 3)},
          .failure = bytes.substr(divide + 1)};
}

void throw_on_failure(std::span<const std::optional<Report>> reports, int ranks, double seconds) {
  std::vector<Ending> endings;
  std::vector<int> late;
  std::string fault;
  std::string stalemate;
  for (int rank = 0; rank < static_cast<int>(reports.size()); ++rank) {
    const Report report = reports[rank].value_or(Report{.state = Report::State::late});
    if (rank < ranks) endings.push_back(report.ending);
    if (report.state == Report::State::late) late.push_back(rank);
    if (report.state == Report::State::at_fault && fault.empty()) fault = report.failure;
    if (report.state == Report::State::waiting && stalemate.empty()) stalemate = report.failure;
  }
  if (late.empty()) throw_if_unanimous(endings);
  if (!fault.empty()) throw CommunicationError(fault);
  if (!late.empty()) throw CommunicationError(no_answer(late, seconds));
  if (!stalemate.empty()) throw CommunicationError(stalemate);
}

}  // namespace seamcheck::transport
