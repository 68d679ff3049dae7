#include "harness/transport/mpi/process_communicator.hpp"

#include <algorithm>

namespace seamcheck::transport {
namespace {

std::size_t bytes_of(const Message& message) {
  return message.kind == Message::Kind::sending ? message.body.size() : std::stoull(message.body);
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
  post_messages(stream);
  if (resources_.gpu_transport != nullptr) launch(stream);
}

void ProcessCommunicator::wait(void* stream) {
  batch_.close();
  if (resources_.gpu_transport != nullptr) {
    resources_.device.wait(resources_.streams.copied.get(), stream);
    return;
  }
  const std::vector<Message> messages = match_peers();
  for (std::size_t i = 0; i < messages.size(); ++i) {
    const Transfer& receive = batch_.receives[i];
    resources_.device.copy(receive.data, messages[i].body.data(), receive.bytes, stream);
  }
  resources_.device.synchronize(stream);
}

void ProcessCommunicator::copy_to_self(void* stream) {
  if (own_sends_.size() != own_receives_.size()) {
    state_.fail(deadlock(rank_, rank_, own_sends_.size() > own_receives_.size()));
  }
  for (std::size_t i = 0; i < own_sends_.size(); ++i) {
    require_size(rank_, own_sends_[i].bytes, rank_, own_receives_[i].bytes);
    resources_.device.copy(own_receives_[i].data, own_sends_[i].data, own_sends_[i].bytes, stream);
  }
}

void ProcessCommunicator::post_messages(void* stream) {
  for (const Transfer& receive : batch_.receives) {
    state_.post(receive.peer, {Message::Kind::receiving, std::to_string(receive.bytes)});
  }
  for (const Transfer& send : batch_.sends) {
    if (resources_.gpu_transport != nullptr) {
      state_.post(send.peer, {Message::Kind::announced, std::to_string(send.bytes)});
      continue;
    }
    std::string bytes(send.bytes, '\0');
    resources_.device.copy(bytes.data(), send.data, send.bytes, stream);
    resources_.device.synchronize(stream);
    state_.post(send.peer, {Message::Kind::sending, std::move(bytes)});
  }
}

// Returns the sender's message for each receive.
std::vector<Message> ProcessCommunicator::match_peers() {
  for (const Transfer& send : batch_.sends) {
    require_size(rank_, send.bytes, send.peer, bytes_of(state_.await_match(send.peer, true)));
  }
  std::vector<Message> messages;
  messages.reserve(batch_.receives.size());
  for (const Transfer& receive : batch_.receives) {
    const Message& message = messages.emplace_back(state_.await_match(receive.peer, false));
    require_size(receive.peer, bytes_of(message), rank_, receive.bytes);
  }
  return messages;
}

// On a stream of its own, so that the transfers overlap the kernels queued before wait().
void ProcessCommunicator::launch(void* stream) {
  match_peers();
  const auto is_empty = [](const Transfer& transfer) { return transfer.bytes == 0; };
  std::erase_if(batch_.sends, is_empty);
  std::erase_if(batch_.receives, is_empty);
  const RankStreams& streams = resources_.streams;
  resources_.device.record(streams.started.get(), stream);
  resources_.device.wait(streams.started.get(), streams.copies.get());
  if (!batch_.sends.empty() || !batch_.receives.empty()) {
    const std::lock_guard lock(resources_.gpu_mutex);
    state_.note_launch();
    resources_.gpu_transport->launch(batch_.sends, batch_.receives, streams.copies.get());
  }
  resources_.device.record(streams.copied.get(), streams.copies.get());
}

void ProcessCommunicator::require_size(int sender, std::size_t sent, int receiver,
                                       std::size_t expected) {
  if (sent != expected) state_.fail(size_mismatch(sender, sent, receiver, expected));
}

}  // namespace seamcheck::transport
