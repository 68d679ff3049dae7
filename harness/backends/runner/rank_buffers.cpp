#include "harness/backends/runner/rank_buffers.hpp"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#include "core/text.hpp"

namespace seamcheck::backends {
namespace {

constexpr std::size_t kGuardBytes = 4096;
constexpr uint8_t kGuardValue = 0xA5;

// One past the slot's last byte, from the arena's start.
int64_t end_of(const Slot& slot) {
  if (element_count(slot.shape) == 0) return slot.offset;
  int64_t last = 0;
  for (std::size_t axis = 0; axis < slot.shape.size(); ++axis) {
    last += (slot.shape[axis] - 1) * slot.strides[axis];
  }
  return slot.offset + (last + 1) * size_of(slot.dtype);
}

}  // namespace

bool wants_exact_allocations() {
  const char* name = "SEAMCHECK_EXACT_ALLOCATIONS";
  const char* text = std::getenv(name);
  return text != nullptr && *text != '\0' && parse_flag(name, text);
}

// Grows in steps, and lets go of what only a huge case needed.
std::byte* RankBuffers::reserve(Buffer& buffer, std::size_t bytes) {
  constexpr std::size_t kStep = std::size_t{4} << 20;
  constexpr std::size_t kMostSpare = std::size_t{256} << 20;
  if (!buffer.memory || bytes > buffer.capacity || buffer.capacity - bytes > kMostSpare) {
    buffer = {};
    const std::size_t capacity = (bytes / kStep + 1) * kStep;
    buffer = {device_.allocate(capacity), capacity};
  }
  return static_cast<std::byte*>(buffer.memory.get());
}

void RankBuffers::load(Call& call, const RankJob& rank, std::byte* bytes, uint8_t workspace_fill) {
  mirrors_.clear();
  exact_allocations_.clear();
  if (exact_) {
    mirror_each_tensor(call, rank, bytes);
  } else {
    const auto size = static_cast<std::size_t>(rank.end - rank.begin);
    std::byte* const base = device_.is_host() ? bytes : reserve(tensors_, size);
    if (!device_.is_host()) mirrors_.push_back({bytes, base, size});
    for (const Slot& slot : rank.slots) {
      call.tensors.at(slot.name).data = base + (slot.offset - rank.begin);
    }
  }
  for (const Mirror& mirror : mirrors_) {
    device_.copy(mirror.device, mirror.host, mirror.bytes, call.stream);
  }
  prepare_workspace(call, workspace_fill);
}

void RankBuffers::mirror_each_tensor(Call& call, const RankJob& rank, std::byte* bytes) {
  std::vector<Slot> slots = rank.slots;
  std::sort(slots.begin(), slots.end(),
            [](const Slot& a, const Slot& b) { return a.offset < b.offset; });
  for (auto first = slots.begin(); first != slots.end();) {
    const int64_t begin = first->offset;
    int64_t end = end_of(*first);
    auto last = first + 1;
    for (; last != slots.end() && last->offset < end; ++last) end = std::max(end, end_of(*last));

    const auto size = static_cast<std::size_t>(end - begin);
    auto* base =
        static_cast<std::byte*>(exact_allocations_.emplace_back(device_.allocate(size)).get());
    mirrors_.push_back({bytes + (begin - rank.begin), base, size});
    for (; first != last; ++first)
      call.tensors.at(first->name).data = base + (first->offset - begin);
  }
}

void RankBuffers::prepare_workspace(Call& call, uint8_t fill) {
  constexpr std::size_t kAbsurd = std::size_t{1} << 48;
  const std::size_t size = call.workspace_bytes;
  if (size > kAbsurd) {
    throw std::length_error("it asks for a workspace of " + std::to_string(size) + " bytes");
  }
  if (exact_) {
    call.workspace = exact_allocations_.emplace_back(device_.allocate(size)).get();
  } else {
    std::byte* const base = reserve(workspace_, size + 2 * kGuardBytes);
    device_.fill(base, kGuardValue, kGuardBytes, call.stream);
    device_.fill(base + kGuardBytes + size, kGuardValue, kGuardBytes, call.stream);
    call.workspace = base + kGuardBytes;
  }
  device_.fill(call.workspace, fill, size, call.stream);
}

bool RankBuffers::unload(const Call& call) {
  // A copy to pageable memory would wait anyway, and may hold up other threads' launches meanwhile.
  device_.synchronize(call.stream);
  for (const Mirror& mirror : mirrors_) {
    device_.copy(mirror.host, mirror.device, mirror.bytes, call.stream);
  }
  guards_.assign(2 * kGuardBytes, kGuardValue);
  if (!exact_) {
    const auto* workspace = static_cast<const std::byte*>(call.workspace);
    device_.copy(guards_.data(), workspace - kGuardBytes, kGuardBytes, call.stream);
    device_.copy(guards_.data() + kGuardBytes, workspace + call.workspace_bytes, kGuardBytes,
                 call.stream);
  }
  device_.synchronize(call.stream);
  static const std::vector<uint8_t> whole(2 * kGuardBytes, kGuardValue);
  return guards_ == whole;
}

}  // namespace seamcheck::backends
