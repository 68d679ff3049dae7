#include "harness/transport/mpi/desk.hpp"

#include <algorithm>

#include "harness/transport/batch.hpp"

namespace seamcheck::transport {
namespace {

constexpr const char* kReleased = "the run has failed elsewhere";

}  // namespace

// A rank leaves once, and nothing that it posts afterwards is sent.
void Desk::leave(Report report) {
  if (reports_[rank_]) return;
  report.launched = launched_;
  for (int peer = 0; peer < static_cast<int>(peers_.size()); ++peer) {
    if (peer != rank_) outbox_.emplace_back(peer, Letter{Letter::Kind::leaving, report.encode()});
  }
  failed_ |= report.state != Report::State::returned;
  reports_[rank_] = std::move(report);
  posted_.notify_one();
  arrived_.notify_one();
}

// The failure is kept, in case the backend swallows the exception.
void Desk::stop(Report::State state, const std::string& message) {
  if (!stopped_) stopped_ = Report{.state = state, .failure = message};
  failed_ = true;
  throw CommunicationError(message);
}

void Desk::fail(const std::string& message) {
  const std::lock_guard lock(mutex_);
  stop(Report::State::at_fault, message);
}

void Desk::finish(const Ending& ending) {
  const std::lock_guard lock(mutex_);
  Report report = stopped_.value_or(Report{});
  // Once the carrier has been cut off, errors of the card are no news either.
  if (!stopped_ && ending.kind != Ending::Kind::returned) {
    report = failed_ && launched_
                 ? Report{.state = Report::State::released}
                 : Report{.state = Report::State::at_fault, .failure = ending.blame(rank_)};
  }
  report.ending = ending;
  leave(std::move(report));
  finished_ = true;
  posted_.notify_one();
}

void Desk::post(int peer, Letter letter) {
  const std::lock_guard lock(mutex_);
  if (failed_) stop(Report::State::released, kReleased);
  outbox_.emplace_back(peer, std::move(letter));
}

void Desk::note_launch() {
  const std::lock_guard lock(mutex_);
  if (failed_) stop(Report::State::released, kReleased);
  launched_ = true;
}

Letter Desk::await_match(int peer, bool is_send) {
  std::unique_lock lock(mutex_);
  posted_.notify_one();
  std::deque<Letter>& letters = is_send ? peers_[peer].receives : peers_[peer].sends;
  awaited_.emplace(peer, is_send);
  arrived_.wait(lock, [&] { return failed_ || !letters.empty() || reports_[peer]; });
  awaited_.reset();
  if (failed_) stop(Report::State::released, kReleased);
  if (letters.empty()) stop(Report::State::at_fault, early_return(peer, rank_));
  Letter letter = std::move(letters.front());
  letters.pop_front();
  return letter;
}

void Desk::serve(Mailbox& mailbox) {
  std::unique_lock lock(mutex_);
  auto outbox = std::exchange(outbox_, {});
  const bool was_finished = finished_;
  lock.unlock();
  for (auto& [peer, letter] : outbox) mailbox.send(peer, std::move(letter));
  const Clock::duration pause = mailbox.progress();

  lock.lock();
  bool any = !outbox.empty();
  for (int peer = 0; peer < static_cast<int>(peers_.size()); ++peer) {
    // What follows a peer's report belongs to the next run.
    while (peer != rank_ && !reports_[peer]) {
      std::optional<Letter> letter = mailbox.take(peer);
      if (!letter) break;
      any = true;
      if (letter->kind == Letter::Kind::leaving) {
        failed_ |=
            reports_[peer].emplace(Report::decode(letter->body)).state != Report::State::returned;
      } else {
        Peer& from = peers_[peer];
        (letter->kind == Letter::Kind::receiving ? from.receives : from.sends)
            .push_back(std::move(*letter));
      }
    }
  }
  if (any) {
    arrived_.notify_one();
  } else {
    posted_.wait_for(lock, pause, [&] { return !outbox_.empty() || finished_ != was_finished; });
  }
}

void Desk::expire() {
  const std::lock_guard lock(mutex_);
  if (stopped_) {
    leave(*stopped_);
  } else if (awaited_) {
    leave({.state = Report::State::waiting,
           .failure = deadlock(rank_, awaited_->first, awaited_->second)});
  } else {
    leave({.state = Report::State::late});
  }
}

Desk::Status Desk::status() const {
  const std::lock_guard lock(mutex_);
  const bool all_reported = std::all_of(reports_.begin(), reports_.end(),
                                        [](const auto& report) { return report.has_value(); });
  return {failed_, launched_, finished_, all_reported && outbox_.empty()};
}

std::vector<std::optional<Report>> Desk::reports() const {
  const std::lock_guard lock(mutex_);
  return reports_;
}

}  // namespace seamcheck::transport
