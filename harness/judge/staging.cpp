#include "harness/judge/staging.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "cases/fill.hpp"

namespace seamcheck::judge {
namespace {

// NaN in every float type, so that reading it shows.
constexpr std::byte kNanByte{0xFF};
// Small and finite in every float type, so that adding to it shows; and no id, tag or -1.
constexpr std::byte kFiniteByte{0x3B};

constexpr int64_t kBlockAlignment = 256;
constexpr int64_t kVectorBytes = 16;
constexpr int64_t kWidestGuard = 16384;

int64_t round_up(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

int64_t span_in_bytes(const Slot& slot) {
  if (element_count(slot.shape) == 0) return 0;
  int64_t last = 0;
  for (std::size_t axis = 0; axis < slot.shape.size(); ++axis) {
    last += (slot.shape[axis] - 1) * slot.strides[axis];
  }
  return (last + 1) * size_of(slot.dtype);
}

// Leaves a gap after every axis. With `heads_first`, heads lie outside tokens, as after a
// transpose.
void spread(Slot& slot, std::size_t token_axes, bool heads_first) {
  const int64_t vector = kVectorBytes / size_of(slot.dtype);
  std::vector<std::size_t> inner_to_outer;
  for (std::size_t axis = slot.shape.size(); axis-- > 0;) inner_to_outer.push_back(axis);
  if (heads_first && slot.shape.size() == token_axes + 2) {
    std::swap(inner_to_outer[1], inner_to_outer[2]);
  }
  int64_t stride = 1;
  for (const std::size_t axis : inner_to_outer) {
    slot.strides[axis] = stride;
    stride = round_up(stride * slot.shape[axis], vector) + vector;
  }
}

// Puts the slots side by side in each token's row.
void interleave(std::vector<Slot>& slots, std::size_t token_axes) {
  const int64_t element = size_of(slots[0].dtype);
  int64_t row = 0;
  for (Slot& slot : slots) {
    slot.offset = row * element;
    row += round_up(slot.strides[token_axes - 1], kVectorBytes / element);
  }
  for (Slot& slot : slots) {
    slot.strides[token_axes - 1] = row;
    if (token_axes == 2) slot.strides[0] = row * std::max<int64_t>(slot.shape[1], 1);
  }
}

// Calls visit(offset in the arena, offset in a dense tensor, bytes) for each unbroken stretch.
// A broadcast row is visited once.
template <class Visit>
void for_each_stretch(Slot slot, Visit visit) {
  for (std::size_t axis = 0; axis < slot.shape.size(); ++axis) {
    if (slot.strides[axis] == 0) slot.shape[axis] = std::min<int64_t>(slot.shape[axis], 1);
  }
  const int64_t count = element_count(slot.shape);
  std::size_t outer_axes = slot.shape.size();
  int64_t stretch = 1;
  while (outer_axes > 0 && slot.strides[outer_axes - 1] == stretch)
    stretch *= slot.shape[--outer_axes];
  const int64_t element = size_of(slot.dtype);
  for (int64_t done = 0; done < count; done += stretch) {
    int64_t offset = 0;
    int64_t rest = done / stretch;
    for (std::size_t axis = outer_axes; axis-- > 0; rest /= slot.shape[axis]) {
      offset += rest % slot.shape[axis] * slot.strides[axis];
    }
    visit(slot.offset + offset * element, done * element, stretch * element);
  }
}

Finding guard_finding(const Slot& slot, int rank, int64_t byte) {
  const int64_t end = slot.offset + span_in_bytes(slot);
  std::string place = "between the rows of";
  if (byte < slot.offset) place = fmt::format("{} bytes before", slot.offset - byte);
  if (byte >= end) place = fmt::format("{} bytes past the end of", byte - end);
  return {Check::guard_band, slot.name,
          fmt::format("rank {} wrote {} {}, outside every tensor", rank, place, slot.name)};
}

}  // namespace

Staging::Staging(const Case& c, const Geometry& geometry, Prefill prefill)
    : case_(c), geometry_(geometry), prefill_(prefill) {
  const Problem& problem = c.problem;
  job_ = {.problem = problem,
          .ranks = std::vector<RankJob>(problem.sharding.ranks()),
          .workspace_fill = static_cast<uint8_t>(prefill == Prefill::nan ? kNanByte : kFiniteByte),
          .expect_refusal = c.expect_refusal};
  for (int rank = 0; rank < problem.sharding.ranks(); ++rank) {
    job_.ranks[rank].begin = end_;
    add_inputs(rank);
    for (const TensorSpec* spec : problem.outputs()) add_block(rank, {slot_for(*spec, rank, true)});
    job_.ranks[rank].end = end_;
  }
}

Slot Staging::slot_for(const TensorSpec& spec, int rank, bool is_output) const {
  const Problem& problem = case_.problem;
  Shape shape = problem.shard_shape(spec);
  if (spec.is_sharded()) {
    // An invalid case has unequal shards.
    const Shape axes = geometry_.placement(spec).shard_axes(rank);
    std::copy(axes.begin(), axes.end(), shape.begin());
  }
  Slot slot{spec.name, problem.dtype_of(spec), shape, dense_strides(shape), 0, is_output};
  const std::size_t token_axes = shape.size() - problem.dims_of(spec).size();
  if (case_.memory == Memory::strided && spec.has_tokens()) {
    spread(slot, token_axes, job_.ranks[rank].slots.size() % 2 == 1);
  }
  if (!is_output && is_broadcast(case_, spec)) std::fill_n(slot.strides.begin(), token_axes, 0);
  return slot;
}

void Staging::add_inputs(int rank) {
  std::vector<const TensorSpec*> waiting = case_.problem.inputs();
  while (!waiting.empty()) {
    const TensorSpec& first = *waiting[0];
    const bool fuses = case_.memory == Memory::fused && first.is_sharded() && !first.is_gradient();
    std::vector<Slot> slots;
    std::erase_if(waiting, [&](const TensorSpec* spec) {
      const bool joins = fuses && spec->is_sharded() && !spec->is_gradient() &&
                         spec->storage == first.storage &&
                         &case_.problem.layout_of(*spec) == &case_.problem.layout_of(first);
      if (spec == &first || joins) slots.push_back(slot_for(*spec, rank, false));
      return spec == &first || joins;
    });
    if (fuses) {
      const std::size_t token_axes = slots[0].shape.size() - case_.problem.dims_of(first).size();
      // A lone tensor stands beside a twin that stays empty, as part of a wider projection.
      const bool alone = slots.size() == 1;
      if (alone) slots.push_back(slots[0]);
      interleave(slots, token_axes);
      if (alone) slots.erase(slots.begin());
    }
    add_block(rank, std::move(slots));
  }
}

void Staging::add_block(int rank, std::vector<Slot> slots) {
  std::vector<Slot>& placed = job_.ranks[rank].slots;
  // Wide enough for a few stray rows.
  const int64_t row_bytes = std::max<int64_t>(slots[0].strides[0], 1) * size_of(slots[0].dtype);
  const int64_t guard = round_up(std::min(4 * row_bytes, kWidestGuard), kBlockAlignment);
  Block block{rank,          end_,         0,
              placed.size(), slots.size(), slots[0].is_output ? kFiniteByte : kNanByte};
  for (Slot& slot : slots) {
    slot.offset += block.begin + guard;
    // Whoever takes a broadcast row for a dense tensor reads guards, and no other tensor.
    const int64_t room =
        std::max(span_in_bytes(slot), element_count(slot.shape) * size_of(slot.dtype));
    end_ = std::max(end_, round_up(slot.offset + room, kBlockAlignment) + guard);
    placed.push_back(std::move(slot));
  }
  block.end = end_;
  blocks_.push_back(block);
}

std::span<const Slot> Staging::slots_of(const Block& block) const {
  return std::span(job_.ranks[block.rank].slots).subspan(block.first_slot, block.slot_count);
}

Tensor Staging::input_of(const TensorMap& whole_inputs, const Slot& slot, int rank) const {
  const TensorSpec& spec = *case_.problem.signature().input(slot.name);
  const Tensor& whole = whole_inputs.at(slot.name);
  // Only the first row is read, and it must not be padding unless all rows are.
  if (is_broadcast(case_, spec) && !geometry_.placement(spec).packed_rows().empty()) {
    return geometry_.placement(spec).pack(whole);
  }
  return spec.is_sharded() ? geometry_.placement(spec).shard(whole, rank) : whole;
}

void Staging::write(const TensorMap& whole_inputs, std::span<std::byte> arena) const {
  for (const Block& block : blocks_) {
    std::fill(&arena[block.begin], arena.data() + block.end, block.guard);
    for (const Slot& slot : slots_of(block)) {
      if (!slot.is_output) {
        const Tensor input = input_of(whole_inputs, slot, block.rank);
        for_each_stretch(slot, [&](int64_t at, int64_t from, int64_t bytes) {
          std::memcpy(&arena[at], input.data() + from, bytes);
        });
      } else if (prefill_ == Prefill::nan && is_float(slot.dtype)) {
        for_each_stretch(slot, [&](int64_t at, int64_t /*from*/, int64_t bytes) {
          std::fill_n(&arena[at], bytes, kNanByte);
        });
      }
    }
  }
}

std::vector<Finding> Staging::read(std::span<std::byte> arena, Observation& observation) const {
  std::vector<Finding> findings;
  for (const Block& block : blocks_) {
    // Elements are wiped once read, which leaves an untouched block all of one byte.
    for (const Slot& slot : slots_of(block)) {
      Tensor tensor = slot.is_output ? Tensor(slot.dtype, slot.shape)
                                     : input_of(observation.inputs, slot, block.rank);
      bool changed = false;
      for_each_stretch(slot, [&](int64_t at, int64_t from, int64_t bytes) {
        if (slot.is_output) {
          std::memcpy(tensor.data() + from, &arena[at], bytes);
        } else {
          changed = changed || std::memcmp(tensor.data() + from, &arena[at], bytes) != 0;
        }
        std::fill_n(&arena[at], bytes, block.guard);
      });
      if (slot.is_output) observation.outputs[slot.name].push_back(std::move(tensor));
      if (changed) {
        findings.push_back({Check::input_changed, slot.name,
                            fmt::format("rank {} changed its input {}", block.rank, slot.name)});
      }
    }
    const std::byte* begin = &arena[block.begin];
    const int64_t bytes = block.end - block.begin;
    if (*begin == block.guard && std::memcmp(begin, begin + 1, bytes - 1) == 0) continue;
    const std::byte* stray =
        std::find_if(begin, begin + bytes, [&](std::byte byte) { return byte != block.guard; });
    findings.push_back(guard_finding(slots_of(block)[0], block.rank, stray - arena.data()));
  }

  for (auto& [name, copies] : observation.outputs) {
    const TensorSpec& spec = *case_.problem.signature().output(name);
    if (spec.is_sharded()) copies = {geometry_.placement(spec).gather(copies)};
    if (spec.axis != Axis::rank) continue;
    Tensor all(copies[0].dtype(), case_.problem.whole_shape(spec));
    std::byte* next = all.data();
    for (const Tensor& own : copies) next = std::copy_n(own.data(), own.bytes(), next);
    copies = {all};
  }
  return findings;
}

}  // namespace seamcheck::judge
