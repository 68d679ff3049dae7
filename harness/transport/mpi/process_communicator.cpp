#include "harness/transport/mpi/process_communicator.hpp"

#include <algorithm>

namespace seamcheck::transport {
namespace {

std::size_t bytes_of(const Letter& letter) {
  return letter.kind == Letter::Kind::sending ? letter.body.size() : std::stoull(letter.body);
}

std::vector<Transfer> extract(std::vector<Transfer>& transfers, int peer) {
  const auto first = std::stable_partition(transfers.begin(), transfers.end(),
                                           [&](const Transfer& one) { return one.peer != peer; });
  std::vector<Transfer> extracted(first, transfers.end());
  transfers.erase(first, transfers.end());
  return extracted;
}

}  // namespace

void ProcessCommunicator::start(std::span<const Transfer> sends, std::span<const Transfer> receives,
                                void* stream) {
  batch_.open(sends, receives, size_);
  own_sends_ = extract(batch_.sends, rank_);
  own_receives_ = extract(batch_.receives, rank_);
  copy_to_self(stream);
  post_letters(stream);
  if (wiring_.carrier != nullptr) launch(stream);
}

void ProcessCommunicator::wait(void* stream) {
  batch_.close();
  if (wiring_.carrier != nullptr) {
    wiring_.device.wait(wiring_.streams.copied.get(), stream);
    return;
  }
  const std::vector<Letter> letters = match_peers();
  for (std::size_t i = 0; i < letters.size(); ++i) {
    const Transfer& receive = batch_.receives[i];
    wiring_.device.copy(receive.data, letters[i].body.data(), receive.bytes, stream);
  }
  wiring_.device.synchronize(stream);
}

void ProcessCommunicator::copy_to_self(void* stream) {
  if (own_sends_.size() != own_receives_.size()) {
    desk_.fail(deadlock(rank_, rank_, own_sends_.size() > own_receives_.size()));
  }
  for (std::size_t i = 0; i < own_sends_.size(); ++i) {
    require_size(rank_, own_sends_[i].bytes, rank_, own_receives_[i].bytes);
    wiring_.device.copy(own_receives_[i].data, own_sends_[i].data, own_sends_[i].bytes, stream);
  }
}

void ProcessCommunicator::post_letters(void* stream) {
  for (const Transfer& receive : batch_.receives) {
    desk_.post(receive.peer, {Letter::Kind::receiving, std::to_string(receive.bytes)});
  }
  for (const Transfer& send : batch_.sends) {
    if (wiring_.carrier != nullptr) {
      desk_.post(send.peer, {Letter::Kind::announced, std::to_string(send.bytes)});
      continue;
    }
    std::string bytes(send.bytes, '\0');
    wiring_.device.copy(bytes.data(), send.data, send.bytes, stream);
    wiring_.device.synchronize(stream);
    desk_.post(send.peer, {Letter::Kind::sending, std::move(bytes)});
  }
}

// Returns the sender's letter for each receive.
std::vector<Letter> ProcessCommunicator::match_peers() {
  for (const Transfer& send : batch_.sends) {
    require_size(rank_, send.bytes, send.peer, bytes_of(desk_.await_match(send.peer, true)));
  }
  std::vector<Letter> letters;
  letters.reserve(batch_.receives.size());
  for (const Transfer& receive : batch_.receives) {
    const Letter& letter = letters.emplace_back(desk_.await_match(receive.peer, false));
    require_size(receive.peer, bytes_of(letter), rank_, receive.bytes);
  }
  return letters;
}

// On a stream of its own, so that the transfers overlap the kernels queued before wait().
void ProcessCommunicator::launch(void* stream) {
  match_peers();
  const auto is_empty = [](const Transfer& transfer) { return transfer.bytes == 0; };
  std::erase_if(batch_.sends, is_empty);
  std::erase_if(batch_.receives, is_empty);
  const RankStreams& streams = wiring_.streams;
  wiring_.device.record(streams.started.get(), stream);
  wiring_.device.wait(streams.started.get(), streams.copies.get());
  if (!batch_.sends.empty() || !batch_.receives.empty()) {
    const std::lock_guard lock(wiring_.carrier_mutex);
    desk_.note_launch();
    wiring_.carrier->launch(batch_.sends, batch_.receives, streams.copies.get());
  }
  wiring_.device.record(streams.copied.get(), streams.copies.get());
}

void ProcessCommunicator::require_size(int sender, std::size_t sent, int receiver,
                                       std::size_t expected) {
  if (sent != expected) desk_.fail(size_mismatch(sender, sent, receiver, expected));
}

}  // namespace seamcheck::transport
