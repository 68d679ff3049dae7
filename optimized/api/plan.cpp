#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "core/text.hpp"
#include "optimized/api/aliasing.hpp"
#include "optimized/api/state.hpp"

namespace seamcheck::optimized {
namespace {

using parallel::densely;
using Slot = UntypedPlan::State::Slot;

constexpr std::size_t kMostTensors = 24;  // Of any op.

// The layout whose tensors have the capacity's shapes.
Layout fullest_layout(const Capacity& capacity, int64_t tokens) {
  if (capacity.sequences < 1 || capacity.sequences > kMaxSequences) {
    throw InvalidInput(
        fmt::format("a capacity has 1 to {} sequences, not {}", kMaxSequences, capacity.sequences));
  }
  std::vector<int64_t> lengths(capacity.sequences, capacity.format == Format::thd ? 0 : tokens);
  lengths[0] = tokens;
  return {.format = capacity.format, .lengths = lengths, .padded = lengths};
}

ReadOffsets bounds_of(const Layout& layout, const std::optional<int64_t>& longest) {
  if (longest && *longest < 0) throw InvalidInput("the longest sequence has a negative length");
  const int64_t tokens = layout.axis_length();
  const int64_t most = std::min(longest.value_or(tokens), tokens);
  return {.batched = layout.format != Format::thd,
          .sequences = static_cast<int32_t>(layout.sequences()),
          .tokens = static_cast<int32_t>(tokens),
          .longest = static_cast<int32_t>(most),
          .most_rows = static_cast<int32_t>(std::min(layout.rows(), most * layout.sequences()))};
}

// Gives the problem its layout, and checks it.
parallel::Setup set_up(const Kernels& kernels, Problem& problem, const Pack& pack) {
  const auto* capacity = std::get_if<Capacity>(&pack);
  int rank = 0;
  if (capacity != nullptr) {
    if (!kernels.read_offsets) throw Unsupported("these kernels cannot read offsets; plan a Shard");
    if (capacity->key_longest && !capacity->key_tokens)
      throw InvalidInput("key_longest needs key_tokens");
    problem.layout = fullest_layout(*capacity, capacity->tokens);
    if (capacity->key_tokens) problem.key_layout = fullest_layout(*capacity, *capacity->key_tokens);
  } else {
    const auto& shard = std::get<Shard>(pack);
    problem.layout = shard.layout;
    problem.key_layout = shard.key_layout;
    problem.sharding = shard.sharding;
    problem.scheme = shard.scheme;
    rank = shard.rank;
  }
  validate(problem);
  if (rank < 0 || rank >= problem.sharding.ranks()) {
    throw InvalidInput(fmt::format("there is no rank {} among {}", rank, problem.sharding.ranks()));
  }
  if (const auto feature = missing_feature(problem, features_of(kernels))) {
    throw Unsupported(fmt::format("these kernels do not have the feature '{}'", *feature));
  }
  kernels.check_support(problem);
  parallel::Setup setup{
      .kernels = kernels, .rank = rank, .sharding = problem.sharding, .scheme = problem.scheme};
  setup.shards.emplace_back(problem.layout, problem.sharding);
  if (problem.key_layout) setup.shards.emplace_back(problem.keys(), problem.sharding);
  if (capacity == nullptr) return setup;
  setup.bounds.push_back(bounds_of(problem.layout, capacity->longest));
  if (problem.key_layout) setup.bounds.push_back(bounds_of(problem.keys(), capacity->key_longest));
  return setup;
}

bool is_empty(const View& view) { return view.batch == 0 || view.tokens == 0; }
// One number for each token and head, as in lse.
bool is_scalar(const TensorSpec& spec, const Shape& shape, Format format) {
  return spec.has_tokens() && spec.storage == Storage::wide &&
         shape.size() == (format == Format::thd ? 2 : 3);
}

Shape shape_of(const View& view) { return {view.batch, view.tokens, view.heads, view.dim}; }

void check_view(const Slot& slot, const View& dense, bool any_tokens, View& view) {
  if (slot.spec == nullptr) {
    throw InvalidInput(fmt::format("'{}' was given, but the plan does not ask for it", slot.name));
  }
  if (view.dtype != dense.dtype) {
    throw InvalidInput(fmt::format("{} is {}, but must be {}", slot.name, to_string(view.dtype),
                                   to_string(dense.dtype)));
  }
  if (view.batch != dense.batch || view.heads != dense.heads || view.dim != dense.dim ||
      (any_tokens ? view.tokens < 0 : view.tokens != dense.tokens)) {
    throw InvalidInput(
        fmt::format("{} has the shape {} as batch, tokens, heads and dim, but must have {}",
                    slot.name, to_string(shape_of(view)), to_string(shape_of(dense))));
  }
  if (is_empty(view)) return;
  const View packed = densely(view);
  auto bits = reinterpret_cast<std::uintptr_t>(view.data);
  for (const auto& [extent, stride] : {std::pair{view.batch, &View::batch_stride},
                                       {view.tokens, &View::token_stride},
                                       {view.heads, &View::head_stride}}) {
    // The stride of an axis of one entry is arbitrary, and must not make rows look misaligned.
    if (extent == 1) view.*stride = packed.*stride;
    if (view.*stride == 0 && (slot.written[0] || slot.written[1])) {
      throw InvalidInput(
          fmt::format("the output {} overlaps itself: an axis has stride 0", slot.name));
    }
    if (view.*stride != packed.*stride && !slot.spec->has_tokens() &&
        slot.spec->axis != Axis::block) {
      throw Unsupported(fmt::format("{} must be dense", slot.name));
    }
    bits |= view.*stride * size_of(view.dtype);
  }
  if (slot.is_scalar && view.head_stride != 1) {
    throw Unsupported(fmt::format("the heads of {} must be dense, but their stride is {}",
                                  slot.name, view.head_stride));
  }
  if (bits % slot.alignment != 0) {
    throw Unsupported(fmt::format(
        "the rows of {}, with strides {}, must be aligned to {} bytes", slot.name,
        to_string(Shape{view.batch_stride, view.token_stride, view.head_stride}), slot.alignment));
  }
}

// Kernels write in any order, and some keep scratch in their outputs.
void check_aliasing(std::span<const Slot> slots, std::span<const View> tensors, int way) {
  std::array<Footprint, kMostTensors> footprints;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!slots[i].used[way]) continue;
    footprints.at(i) = Footprint(tensors[i]);
    for (std::size_t j = 0; j < i; ++j) {
      if (!slots[i].written[way] && !slots[j].written[way]) continue;
      if (!footprints[i].shares_byte_with(footprints[j])) continue;
      const auto [output, other] = slots[i].written[way] ? std::pair{i, j} : std::pair{j, i};
      throw InvalidInput(
          fmt::format("the output {} shares memory with the {} {}", slots[output].name,
                      slots[other].written[way] ? "output" : "input", slots[other].name));
    }
  }
}

void check_offsets(const char* name, const Offsets& offsets, const ReadOffsets* bounds) {
  const bool is_thd = bounds != nullptr && !bounds->batched;
  if (is_thd && offsets.cu_seqlens == nullptr) {
    throw InvalidInput(fmt::format("the run needs {}.cu_seqlens", name));
  }
  if (!is_thd && (offsets.cu_seqlens != nullptr || offsets.cu_seqlens_padded != nullptr)) {
    throw InvalidInput(fmt::format(
        "{}.cu_seqlens are read only by a plan with a capacity for them, in thd", name));
  }
  if ((is_thd || bounds == nullptr) && offsets.seqlens != nullptr) {
    throw InvalidInput(fmt::format(
        "{}.seqlens are read only by a plan with a capacity for them, in bshd or sbhd", name));
  }
}

void check_run(const parallel::Setup& setup, const Run& run) {
  check_buffer("workspace", run.workspace, run.workspace_bytes);
  check_buffer("tables", run.tables, setup.tables.size());
  check_offsets("offsets", run.offsets, setup.bounds.empty() ? nullptr : setup.bounds.data());
  check_offsets("key_offsets", run.key_offsets,
                setup.bounds.size() < 2 ? nullptr : &setup.bounds[1]);
  const int ranks = setup.sharding.ranks();
  if (ranks == 1) return;
  if (run.communicator == nullptr)
    throw InvalidInput(fmt::format("{} ranks need a communicator", ranks));
  if (run.communicator->size() != ranks || run.communicator->rank() != setup.rank) {
    throw InvalidInput(
        fmt::format("the call is for rank {} of {}, but its communicator is rank {} of {}",
                    setup.rank, ranks, run.communicator->rank(), run.communicator->size()));
  }
}

}  // namespace

Features features_of(const Kernels& kernels) {
  Features all = first_features();
  all.insert(kernels.features.begin(), kernels.features.end());
  return all;
}

void check_buffer(const char* name, const void* memory, std::size_t bytes) {
  if (reinterpret_cast<std::uintptr_t>(memory) % Context::kAlignment == 0 &&
      (memory != nullptr || bytes == 0))
    return;
  throw InvalidInput(
      fmt::format("the {} must be memory aligned to {} bytes", name, Context::kAlignment));
}

View view_for(const TensorSpec& spec, const TensorRef& tensor, Format format) {
  if (spec.axis == Axis::block) return parallel::token_view(tensor, Format::thd);
  if (spec.has_tokens()) {
    const View view = parallel::token_view(tensor, format);
    return is_scalar(spec, tensor.shape, format) ? parallel::as_scalars(view) : view;
  }
  const bool is_state = spec.axis == Axis::sequence;
  const auto tokens = static_cast<int32_t>(is_state ? tensor.shape[0] : 1);
  const auto heads = static_cast<int32_t>(is_state ? tensor.shape[1] : 1);
  const auto dim = static_cast<int32_t>(element_count(tensor.shape) / tokens / heads);
  return densely({tensor.data, tensor.dtype, 1, tokens, heads, dim});
}

UntypedPlan::State::State(const Kernels& kernels, Problem op, const Pack& pack,
                          std::string_view names, std::string_view saved)
    : problem(std::move(op)),
      setup(set_up(kernels, problem, pack)),
      moves_rows(problem.signature().moves_rows) {
  const std::vector<std::string> kept = split(saved, " ");
  const std::array specs{problem.inputs(), problem.outputs()};
  for (const std::string& name : split(names, " ")) {
    Slot& slot = slots.emplace_back(Slot{name});
    View& view = dense.emplace_back();
    for (const bool is_output : {false, true}) {
      const auto found = std::ranges::find(specs[is_output ? 1 : 0], name, &TensorSpec::name);
      if (found == specs[is_output ? 1 : 0].end()) continue;
      const TensorSpec& spec = **found;
      const Shape shape = problem.shard_shape(spec);
      view = view_for(spec, {nullptr, problem.dtype_of(spec), shape, dense_strides(shape)},
                      problem.layout.format);
      slot.spec = &spec;
      slot.used = {!spec.is_gradient(), spec.is_gradient() || std::ranges::count(kept, name) > 0};
      slot.written = {is_output && !spec.is_gradient(), is_output && spec.is_gradient()};
      slot.padding_bits = parallel::bits_of(view.dtype, spec.padding);
      slot.is_scalar = is_scalar(spec, shape, problem.layout.format);
      if (spec.storage == Storage::data && !moves_rows && problem.op != "conv1d" &&
          problem.op != "loss")
        slot.alignment = kernels.row_alignment;
    }
  }
}

// Sizing the passes also works out all that they keep in the setup.
UntypedPlan::UntypedPlan(std::shared_ptr<State> state) : state_(std::move(state)) {
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    if (pass == Pass::backward && !state_->problem.gradients) continue;
    Context sizing;
    std::vector<View> tensors = state_->dense;
    queue(pass, tensors, {}, sizing);
    state_->workspace_bytes[static_cast<int>(pass)] = sizing.peak();
  }
  // Its callers upload none, which only a device would notice.
  if (!state_->setup.bounds.empty() && !state_->setup.tables.empty()) {
    throw std::logic_error("a plan for a capacity has tables");
  }
}

std::span<const View> UntypedPlan::tensors() const { return state_->dense; }
const TensorSpec* UntypedPlan::spec(std::size_t tensor) const { return state_->slots[tensor].spec; }
std::span<const std::byte> UntypedPlan::tables() const { return state_->setup.tables; }
std::size_t UntypedPlan::workspace_bytes(Pass pass) const {
  return state_->workspace_bytes[static_cast<int>(pass)];
}

void UntypedPlan::check(std::span<View> tensors) const {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Slot& slot = state_->slots[i];
    // Only the device knows how many blocks a pack has.
    const bool any_tokens =
        slot.spec != nullptr && slot.spec->axis == Axis::block && !state_->setup.bounds.empty();
    if (tensors[i].present() || tensors[i].data != nullptr)
      check_view(slot, state_->dense[i], any_tokens, tensors[i]);
  }
}

void UntypedPlan::queue(Pass pass, std::span<View> tensors, const Run& run,
                        Context& context) const {
  State& state = *state_;
  const auto way = static_cast<int>(pass);
  if (pass == Pass::backward && !state.problem.gradients) {
    throw InvalidInput(fmt::format(
        "a backward pass needs a problem with gradients, and this {} has none", state.problem.op));
  }
  check(tensors);
  std::array<ReadOffsets, 2> outputs;  // Only their `padded`: by the layout that they follow.
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Slot& slot = state.slots[i];
    if (!slot.used[way]) continue;
    if (!tensors[i].present()) {
      throw InvalidInput(fmt::format("{} needs the tensor '{}'", state.problem.op, slot.name));
    }
    if (!context.sizing() && tensors[i].data == nullptr && !is_empty(tensors[i])) {
      throw InvalidInput(fmt::format("{} has no data", slot.name));
    }
    if (!slot.written[way] || !slot.spec->has_tokens()) continue;
    ReadOffsets& list = outputs[state.setup.layout_of(slot.spec->axis)];
    if (list.padded_count == ReadOffsets::kMostPadded) throw std::logic_error("too many outputs");
    list.padded[list.padded_count++] = {tensors[i], slot.padding_bits};
  }
  if (!context.sizing()) {
    check_aliasing(state.slots, tensors, way);
    check_run(state.setup, run);
  }

  const Context::Scope scope(context);
  parallel::Rank rank(state.setup, pass, run, context);
  for (std::size_t layout = 0; layout < state.setup.shards.size() && !state.moves_rows; ++layout) {
    rank.read_layout(layout, std::span(outputs[layout].padded, outputs[layout].padded_count));
  }
  state.bodies[way](rank, tensors);
}

}  // namespace seamcheck::optimized
