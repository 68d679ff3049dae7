#include "optimized/parallel/rank.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"

namespace seamcheck::optimized::parallel {
namespace {

RowRuns all_rows(const View& view, int32_t from_row) {
  RowRuns runs;
  for (int32_t batch = 0; batch < view.batch; ++batch) {
    runs.add({.from_batch = batch, .from_row = from_row, .to_batch = batch, .rows = view.tokens});
  }
  return runs;
}

// Not if the caller has put a kernel of its own in `move_rows`.
bool moves_by_host_table(const Kernels& kernels) {
  const auto* mover = kernels.move_rows.target<decltype(Kernels::move_rows_by_host_table)>();
  return mover != nullptr && *mover == kernels.move_rows_by_host_table;
}

}  // namespace

uint64_t bits_of(DType dtype, double value) {
  uint64_t bits = 0;
  store(dtype, &bits, value);
  return bits;
}

Rank::Rank(const Kernels& kernels, const Call& call, Context& context)
    : kernels_(kernels),
      call_(call),
      context_(context),
      query_shards_(call.problem.layout, call.problem.sharding),
      key_shards_(call.problem.keys(), call.problem.sharding) {}

const TensorRef& Rank::tensor(const std::string& name) const {
  for (const auto* tensors : {&replaced_, &call_.tensors}) {
    if (const auto found = tensors->find(name); found != tensors->end()) return found->second;
  }
  throw InvalidInput(fmt::format("{} needs the tensor '{}'", problem().op, name));
}

bool Rank::has(const std::string& name) const {
  const auto named = [&](const TensorSpec* spec) { return spec->name == name; };
  return std::ranges::any_of(problem().inputs(), named) ||
         std::ranges::any_of(problem().outputs(), named);
}

float* Rank::weights(const std::string& name) const {
  if (!has(name)) return nullptr;
  void* data = tensor(name).data;
  // Kernels tell an optional weight by its pointer, also while they are sized without data.
  return context_.sizing() ? context_.take<float>(0) : static_cast<float*>(data);
}

View Rank::states(const std::string& name) const {
  if (!has(name)) return {};
  const TensorRef& state = tensor(name);
  return densely({.data = state.data,
                  .batch = 1,
                  .tokens = static_cast<int32_t>(state.shape[0]),
                  .heads = static_cast<int32_t>(state.shape[1]),
                  .dim = static_cast<int32_t>(state.shape[2] * state.shape[3])});
}

TensorRef Rank::replace_with_dense(const std::string& name) {
  TensorRef dense = tensor(name);
  dense.strides = dense_strides(dense.shape);
  dense.data = context_.take<std::byte>(element_count(dense.shape) * size_of(dense.dtype));
  return replaced_[name] = dense;
}

View Rank::scratch(View like) const {
  like.data = context_.take<std::byte>(static_cast<int64_t>(bytes_of(like)));
  return densely(like);
}

View Rank::scratch(View like, DType dtype) const {
  like.dtype = dtype;
  return scratch(like);
}

View Rank::scratch(View like, int32_t batch, int32_t tokens) const {
  like.batch = batch;
  like.tokens = tokens;
  return scratch(like);
}

void Rank::upload(void* to, const void* from, std::size_t bytes) const {
  if (!context_.sizing() && bytes > 0) kernels_.upload(to, from, bytes, context_);
}

template <class Entry>
Table<Entry> Rank::uploaded(const std::vector<Entry>& entries) const {
  auto* device = context_.take<Entry>(std::ssize(entries));
  upload(device, entries.data(), entries.size() * sizeof(Entry));
  return {.host = entries.data(),
          .device = device,
          .count = static_cast<int32_t>(entries.size()),
          .rows = entries.empty() ? 0 : entries.back().offset + entries.back().rows};
}

Table<Piece> Rank::table(Pieces pieces) {
  int32_t offset = 0;
  for (Piece& piece : pieces) {
    piece.offset = offset;
    offset += piece.rows;
  }
  return uploaded(pieces_.emplace_back(std::move(pieces)));
}

Table<Piece> Rank::borrowed_table(const Pieces& pieces) const { return uploaded(pieces); }

Table<RowRun> Rank::table(const RowRuns& runs) {
  const std::vector<RowRun>& kept = runs_.emplace_back(runs.runs());
  if (!moves_by_host_table(kernels_)) return uploaded(kept);
  return {.host = kept.data(), .count = static_cast<int32_t>(kept.size()), .rows = runs.rows()};
}

void Rank::move(const MoveRows& arguments) const {
  if (arguments.runs.rows > 0) launch(&Kernels::move_rows, arguments);
}

void Rank::move(const View& from, const View& to, const RowRuns& runs) {
  const Context::Scope scope(context_);
  move({.from = from, .to = to, .runs = table(runs)});
}

void Rank::copy(const View& from, const View& to) { move(from, to, all_rows(to, 0)); }

void Rank::add(const View& from, const View& to) {
  const Context::Scope scope(context_);
  move({.from = from, .to = to, .runs = table(all_rows(to, 0)), .add = true});
}

void Rank::zero(const View& view) { move({}, view, all_rows(view, RowRun::kFill)); }

void Rank::start(std::span<const Transfer> sends, std::span<const Transfer> receives) const {
  if (!context_.sizing() && ranks() > 1) {
    call_.communicator->start(sends, receives, context_.stream());
  }
}

void Rank::wait() const {
  if (!context_.sizing() && ranks() > 1) call_.communicator->wait(context_.stream());
}

}  // namespace seamcheck::optimized::parallel
