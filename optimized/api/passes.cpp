#include "optimized/api/passes.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "core/text.hpp"
#include "optimized/api/state.hpp"
#include "optimized/parallel/ops.hpp"

namespace seamcheck::optimized {
namespace {

// What a View cannot express. The plan checks the rest.
void check_tensor(const Problem& problem, const std::string& name, const TensorRef& tensor) {
  std::vector<const TensorSpec*> specs = problem.inputs();
  for (const TensorSpec* output : problem.outputs()) specs.push_back(output);
  const auto spec = std::ranges::find(specs, name, &TensorSpec::name);
  if (spec == specs.end()) {
    if (problem.signature().input(name) != nullptr || problem.signature().output(name) != nullptr) {
      throw InvalidInput(fmt::format(
          "'{}' was given, but the problem does not ask for it; see its `extras` and `gradients`",
          name));
    }
    std::vector<std::string> known(specs.size());
    std::ranges::transform(specs, known.begin(), &TensorSpec::name);
    throw InvalidInput(
        fmt::format("{} has no tensor '{}'. {}", problem.op, name, suggestion(name, known)));
  }
  if (const Shape expected = problem.shard_shape(**spec); tensor.shape != expected) {
    throw InvalidInput(fmt::format("{} has the shape {}, but each rank's must be {}", name,
                                   to_string(tensor.shape), to_string(expected)));
  }
  if (tensor.strides.size() != tensor.shape.size()) {
    throw InvalidInput(fmt::format("{} has {} axes, but {} strides", name, tensor.shape.size(),
                                   tensor.strides.size()));
  }
  if (element_count(tensor.shape) == 0) return;
  if (!(*spec)->has_tokens() && problem.signature().output(name) != nullptr) {
    for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      if (tensor.shape[axis] == 1 || tensor.strides[axis] != 0) continue;
      throw InvalidInput(fmt::format("the output {} overlaps itself: an axis has stride 0", name));
    }
  }
  if (problem.row_shape(**spec).empty()) return;  // The last axis is one of tokens.
  if (tensor.shape.back() > 1 && tensor.strides.back() != 1) {
    throw Unsupported(fmt::format("the last axis of {} must be dense, but its stride is {}", name,
                                  tensor.strides.back()));
  }
}

bool reads_offsets(const Kernels& kernels, const Problem& problem) {
  return problem.sharding.ranks() == 1 && kernels.read_offsets;
}

UntypedPlan plan_for(const Kernels& kernels, const Call& call) {
  const Problem& problem = call.problem;
  validate(problem);
  for (const auto& [name, tensor] : call.tensors) check_tensor(problem, name, tensor);
  if (!reads_offsets(kernels, problem) || call.rank != 0) {
    return plan_by_name(
        kernels, problem,
        Shard{problem.layout, problem.sharding, call.rank, problem.scheme, problem.key_layout});
  }
  Capacity capacity{problem.layout.axis_length(), problem.layout.sequences(),
                    std::ranges::max(problem.layout.lengths), problem.layout.format};
  if (problem.key_layout) {
    capacity.key_tokens = problem.keys().axis_length();
    capacity.key_longest = std::ranges::max(problem.keys().lengths);
  }
  return plan_by_name(kernels, problem, capacity);
}

// `stored` is the layout's part of CallPlan::offsets_. What a caller may leave out is left out.
Offsets offsets_in(const Layout& layout, const int32_t* stored, bool is_padded) {
  if (layout.format != Format::thd) return {.seqlens = is_padded ? stored : nullptr};
  return {stored, is_padded ? stored + layout.sequences() + 1 : nullptr};
}

void copy_rows(const Kernels& kernels, const View& from, const View& to, Context& context) {
  const Context::Scope scope(context);
  const parallel::RowRuns all = parallel::all_rows(to);
  const auto count = static_cast<int32_t>(all.runs().size());
  auto* runs = context.take<RowRun>(count);
  if (!context.sizing()) kernels.upload(runs, all.runs().data(), count * sizeof(RowRun), context);
  kernels.move_rows({from, to, {all.runs().data(), runs, count, all.rows()}}, context);
}

}  // namespace

CallPlan::CallPlan(const Kernels& kernels, const Call& call)
    : kernels_(kernels), plan_(plan_for(kernels, call)) {
  std::vector<View> views = views_of(call);
  plan_.check(views);
  if (!reads_offsets(kernels, call.problem)) return;
  for (const Layout* layout : {&call.problem.layout, &call.problem.keys()}) {
    const std::size_t start = offsets_.size();
    const bool is_thd = layout->format == Format::thd;
    for (const int64_t value : is_thd ? offsets_of(layout->lengths) : layout->lengths)
      offsets_.push_back(static_cast<int32_t>(value));
    if (is_thd) {
      for (const int64_t value : offsets_of(layout->padded))
        offsets_.push_back(static_cast<int32_t>(value));
    }
    stored_.push_back({start, layout->lengths != layout->padded});
    if (!call.problem.key_layout) break;
  }
}

std::vector<View> CallPlan::views_of(const Call& call) const {
  std::vector<View> views(plan_.tensors().size());
  for (std::size_t i = 0; i < views.size(); ++i) {
    const TensorSpec* spec = plan_.spec(i);
    if (spec == nullptr || !call.tensors.contains(spec->name)) continue;
    views[i] = view_for(*spec, call.tensors.at(spec->name), call.problem.layout.format);
  }
  return views;
}

std::span<const std::byte> CallPlan::constants() const {
  return offsets_.empty() ? plan_.tables() : std::as_bytes(std::span(offsets_));
}

void CallPlan::queue(const Call& call, Pass pass, Context& context) const {
  Run run{.workspace = call.workspace,
          .workspace_bytes = call.workspace_bytes,
          .communicator = call.communicator};
  run.tables = context.take<std::byte>(std::ssize(constants()));
  for (std::size_t i = 0; i < stored_.size(); ++i) {
    (i == 0 ? run.offsets : run.key_offsets) =
        offsets_in(call.problem.layout, static_cast<const int32_t*>(run.tables) + stored_[i].start,
                   stored_[i].is_padded);
  }
  // Plans take weights and states without gaps, so a dense copy stands in for any other.
  std::vector<View> views = views_of(call);
  std::vector<std::pair<View, View>> results;
  for (std::size_t i = 0; i < views.size(); ++i) {
    const TensorSpec* spec = plan_.spec(i);
    if (!views[i].present() || (spec->axis != Axis::shared && spec->axis != Axis::sequence))
      continue;
    const TensorRef& tensor = call.tensors.at(spec->name);
    if (tensor.strides == dense_strides(tensor.shape)) continue;
    const View gapped = parallel::trailing_view(tensor);
    View dense = parallel::densely(gapped);
    views[i].data = dense.data =
        context.take<std::byte>(static_cast<int64_t>(parallel::bytes_of(dense)));
    if (call.problem.signature().input(spec->name) != nullptr) {
      copy_rows(kernels_, gapped, dense, context);
    } else if (spec->is_gradient() == (pass == Pass::backward)) {
      results.emplace_back(dense, gapped);
    }
  }
  plan_.queue(pass, views, run, context);
  for (const auto& [dense, gapped] : results) copy_rows(kernels_, dense, gapped, context);
}

std::size_t CallPlan::workspace_bytes(const Call& call, Pass pass) const {
  Context sizing;
  queue(call, pass, sizing);
  return sizing.peak();
}

void CallPlan::upload(const Call& call) const {
  for (const auto& [name, tensor] : call.tensors) {
    if (tensor.data == nullptr && element_count(tensor.shape) > 0)
      throw InvalidInput(fmt::format("{} has no data", name));
  }
  check_buffer("workspace", call.workspace, call.workspace_bytes);
  Context context(call.workspace, call.workspace_bytes, call.stream);
  auto* to = context.take<std::byte>(std::ssize(constants()));
  if (!constants().empty()) kernels_.upload(to, constants().data(), constants().size(), context);
}

void CallPlan::run(const Call& call, Pass pass) const {
  Context context(call.workspace, call.workspace_bytes, call.stream);
  queue(call, pass, context);
}

void check_call(const Kernels& kernels, const Call& call) { const CallPlan plan(kernels, call); }

std::size_t pass_workspace_bytes(const Kernels& kernels, const Call& call, Pass pass) {
  return CallPlan(kernels, call).workspace_bytes(call, pass);
}

void run_pass(const Kernels& kernels, const Call& call, Pass pass) {
  const CallPlan plan(kernels, call);
  plan.upload(call);
  plan.run(call, pass);
}

std::vector<int64_t> partition_index_map(const Layout& layout, const Sharding& sharding, int rank) {
  validate(layout, sharding);
  if (rank < 0 || rank >= sharding.ranks()) {
    throw InvalidInput(fmt::format("there is no rank {} among {}", rank, sharding.ranks()));
  }
  const parallel::Shards shards(layout, sharding);
  const parallel::RowRuns runs = parallel::runs_into_shard(shards, rank);
  std::vector<int64_t> map(shards.tokens());
  for (const RowRun& run : runs.runs()) {
    if (run.to_batch > 0) break;
    for (int32_t i = 0; i < run.rows; ++i) map[run.to_row + i] = run.from_row + i * run.from_step;
  }
  return map;
}

}  // namespace seamcheck::optimized
