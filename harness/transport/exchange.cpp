#include "harness/transport/exchange.hpp"

#include <fmt/core.h>

#include <set>
#include <utility>

namespace seamcheck::transport {

Exchange::Exchange(Device& device, int ranks) : device_(device), ranks_(ranks) {}

void Exchange::complete(int rank, const Batch& batch, const RankStreams& streams, void* stream) {
  std::unique_lock lock(mutex_);
  RankState& self = ranks_[rank];
  self.streams = &streams;
  self.stream = stream;
  for (const Transfer& send : batch.sends) post(rank, send, true);
  for (const Transfer& receive : batch.receives) post(rank, receive, false);
  check_progress();

  const auto is_done = [&] {
    return self.copying == 0 && (self.unmatched == 0 || !failure_.empty());
  };
  while (!self.copies.empty() || !is_done()) {
    if (self.copies.empty()) {
      self.changed.wait(lock);
    } else {
      make_copies(rank, lock);
    }
  }
  if (!failure_.empty()) throw CommunicationError(failure_);
}

void Exchange::make_copies(int rank, std::unique_lock<std::mutex>& lock) {
  const std::vector<Copy> copies = std::exchange(ranks_[rank].copies, {});
  if (failure_.empty()) {
    lock.unlock();
    try {
      queue_copies(rank, copies);
    } catch (const std::exception& error) {
      fail(fmt::format("a transfer of rank {} failed: {}", rank, error.what()));
    }
    lock.lock();
  }
  for (const Copy& copy : copies) {
    RankState& peer = ranks_[copy.peer];
    if (--peer.copying == 0 && (peer.unmatched == 0 || !failure_.empty())) {
      peer.changed.notify_one();
    }
  }
}

void Exchange::post(int rank, const Transfer& transfer, bool is_send) {
  if (!failure_.empty()) return;
  const int peer = transfer.peer;
  const Key wanted{peer, rank, !is_send};
  const auto found = unmatched_.lower_bound(wanted);
  if (found == unmatched_.end() || found->first != wanted) {
    unmatched_.emplace(Key{rank, peer, is_send}, transfer);
    ++ranks_[rank].unmatched;
    if (ranks_[peer].left) fail_locked(early_return(peer, rank));
    return;
  }
  const Transfer& send = is_send ? transfer : found->second;
  const Transfer& receive = is_send ? found->second : transfer;
  if (send.bytes != receive.bytes) {
    fail_locked(size_mismatch(receive.peer, send.bytes, send.peer, receive.bytes));
    return;
  }
  // The rank that comes second is awake, but a long copy on the host is worth the receiver's cores.
  const bool peer_copies = is_send && device_.is_host() && send.bytes >= kLeastSharedBytes;
  const auto [copier, held] = peer_copies ? std::pair{peer, rank} : std::pair{rank, peer};
  ranks_[copier].copies.push_back({held, receive.data, send.data, send.bytes});
  ++ranks_[held].copying;
  unmatched_.erase(found);
  --ranks_[peer].unmatched;
  if (peer_copies) ranks_[peer].changed.notify_one();
}

// The peers are held inside complete() meanwhile, so their streams and events stand still.
void Exchange::queue_copies(int rank, const std::vector<Copy>& copies) {
  std::set<int> involved;
  for (const Copy& copy : copies) {
    if (copy.bytes > 0) involved.insert({rank, copy.peer});
  }
  if (involved.empty()) return;
  const RankStreams& own = *ranks_[rank].streams;
  void* const stream = own.copies.get();
  for (const int member : involved) device_.wait(ranks_[member].streams->started.get(), stream);
  for (const Copy& copy : copies) device_.copy(copy.to, copy.from, copy.bytes, stream);
  device_.record(own.copied.get(), stream);
  for (const int member : involved) device_.wait(own.copied.get(), ranks_[member].stream);
}

// If every rank that is still here has an unmatched transfer, none can ever be matched.
void Exchange::check_progress() {
  if (unmatched_.empty() || !failure_.empty()) return;
  for (const RankState& member : ranks_) {
    if (!member.left && member.unmatched == 0) return;
  }
  const auto [owner, peer, is_send] = unmatched_.begin()->first;
  fail_locked(deadlock(owner, peer, is_send));
}

void Exchange::leave(int rank) {
  const std::lock_guard lock(mutex_);
  ranks_[rank].left = true;
  if (!failure_.empty()) return;
  for (const auto& [key, transfer] : unmatched_) {
    if (transfer.peer == rank) fail_locked(early_return(rank, std::get<0>(key)));
  }
  check_progress();
}

void Exchange::fail(const std::string& message) {
  const std::lock_guard lock(mutex_);
  fail_locked(message);
}

void Exchange::fail_locked(const std::string& message) {
  if (!failure_.empty()) return;
  failure_ = message;
  for (RankState& member : ranks_) member.changed.notify_one();
}

std::string Exchange::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

std::vector<int> Exchange::busy_ranks() const {
  const std::lock_guard lock(mutex_);
  std::vector<int> busy;
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
    const RankState& member = ranks_[rank];
    if (!member.left && member.unmatched == 0) busy.push_back(static_cast<int>(rank));
  }
  return busy;
}

}  // namespace seamcheck::transport
