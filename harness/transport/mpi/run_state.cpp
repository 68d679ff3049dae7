#include "harness/transport/mpi/run_state.hpp"

#include <algorithm>

#include "harness/transport/batch.hpp"

namespace seamcheck::transport {
namespace {

constexpr const char* kReleased = "the run has failed elsewhere";

}  // namespace

// A rank leaves once, and nothing that it posts afterwards is sent.
void RunState::leave(RankStatus status) {
  if (statuses_[rank_]) return;
  status.launched = launched_;
  for (int peer = 0; peer < static_cast<int>(peers_.size()); ++peer) {
    if (peer != rank_)
      send_queue_.emplace_back(peer, Message{Message::Kind::leaving, status.encode()});
  }
  failed_ |= status.state != RankStatus::State::returned;
  statuses_[rank_] = std::move(status);
  posted_.notify_one();
  arrived_.notify_one();
}

// The failure is kept, in case the backend swallows the exception.
void RunState::stop(RankStatus::State state, const std::string& message) {
  if (!stopped_) stopped_ = RankStatus{.state = state, .failure = message};
  failed_ = true;
  throw CommunicationError(message);
}

void RunState::fail(const std::string& message) {
  const std::lock_guard lock(mutex_);
  stop(RankStatus::State::at_fault, message);
}

void RunState::finish(const Outcome& outcome) {
  const std::lock_guard lock(mutex_);
  RankStatus status = stopped_.value_or(RankStatus{});
  // Once the GPU transport has been aborted, errors of the card are no news either.
  if (!stopped_ && outcome.kind != Outcome::Kind::ok) {
    status = failed_ && launched_ ? RankStatus{.state = RankStatus::State::released}
                                  : RankStatus{.state = RankStatus::State::at_fault,
                                               .failure = blame(rank_, outcome)};
  }
  status.outcome = outcome;
  leave(std::move(status));
  finished_ = true;
  posted_.notify_one();
}

void RunState::post(int peer, Message message) {
  const std::lock_guard lock(mutex_);
  if (failed_) stop(RankStatus::State::released, kReleased);
  send_queue_.emplace_back(peer, std::move(message));
}

void RunState::note_launch() {
  const std::lock_guard lock(mutex_);
  if (failed_) stop(RankStatus::State::released, kReleased);
  launched_ = true;
}

Message RunState::await_match(int peer, bool is_send) {
  std::unique_lock lock(mutex_);
  posted_.notify_one();
  std::deque<Message>& messages = is_send ? peers_[peer].receives : peers_[peer].sends;
  awaited_.emplace(peer, is_send);
  arrived_.wait(lock, [&] { return failed_ || !messages.empty() || statuses_[peer]; });
  awaited_.reset();
  if (failed_) stop(RankStatus::State::released, kReleased);
  if (messages.empty()) stop(RankStatus::State::at_fault, early_return(peer, rank_));
  Message message = std::move(messages.front());
  messages.pop_front();
  return message;
}

void RunState::serve(MpiWorld& world) {
  std::unique_lock lock(mutex_);
  auto send_queue = std::exchange(send_queue_, {});
  const bool was_finished = finished_;
  lock.unlock();
  for (auto& [peer, message] : send_queue) world.send(peer, std::move(message));
  const Clock::duration pause = world.progress();

  lock.lock();
  bool any = !send_queue.empty();
  for (int peer = 0; peer < static_cast<int>(peers_.size()); ++peer) {
    // What follows a peer's status belongs to the next run.
    while (peer != rank_ && !statuses_[peer]) {
      std::optional<Message> message = world.take(peer);
      if (!message) break;
      any = true;
      if (message->kind == Message::Kind::leaving) {
        failed_ |= statuses_[peer].emplace(RankStatus::decode(message->body)).state !=
                   RankStatus::State::returned;
      } else {
        Peer& from = peers_[peer];
        (message->kind == Message::Kind::receiving ? from.receives : from.sends)
            .push_back(std::move(*message));
      }
    }
  }
  if (any) {
    arrived_.notify_one();
  } else {
    posted_.wait_for(lock, pause,
                     [&] { return !send_queue_.empty() || finished_ != was_finished; });
  }
}

void RunState::expire() {
  const std::lock_guard lock(mutex_);
  if (stopped_) {
    leave(*stopped_);
  } else if (awaited_) {
    leave({.state = RankStatus::State::waiting,
           .failure = deadlock(rank_, awaited_->first, awaited_->second)});
  } else {
    leave({.state = RankStatus::State::late});
  }
}

RunState::Progress RunState::progress() const {
  const std::lock_guard lock(mutex_);
  const bool all_reported = std::all_of(statuses_.begin(), statuses_.end(),
                                        [](const auto& status) { return status.has_value(); });
  return {failed_, launched_, finished_, all_reported && send_queue_.empty()};
}

std::vector<std::optional<RankStatus>> RunState::statuses() const {
  const std::lock_guard lock(mutex_);
  return statuses_;
}

}  // namespace seamcheck::transport
