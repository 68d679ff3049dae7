#include "harness/faults/injector.hpp"

#include <atomic>
#include <cstring>

#include "harness/faults/elements.hpp"
#include "optimized/api/passes.hpp"
#include "optimized/parallel/views.hpp"

namespace seamcheck::faults {
namespace {

class ZeroingCommunicator final : public Communicator {
 public:
  explicit ZeroingCommunicator(Communicator& real) : real_(real) {}

  int rank() const override { return real_.rank(); }
  int size() const override { return real_.size(); }

  void start(std::span<const Transfer> sends, std::span<const Transfer> receives,
             void* stream) override {
    receives_.assign(receives.begin(), receives.end());
    real_.start(sends, receives, stream);
  }

  void wait(void* stream) override {
    real_.wait(stream);
    for (const Transfer& receive : receives_) std::memset(receive.data, 0, receive.bytes);
  }

 private:
  Communicator& real_;
  std::vector<Transfer> receives_;
};

void run_with_own_workspace(const Kernels& kernels, Call call, Pass pass) {
  call.workspace_bytes = pass_workspace_bytes(kernels, call, pass);
  Workspace workspace(call.workspace_bytes);
  call.workspace = workspace.data();
  run_pass(kernels, call, pass);
}

TensorRef borrow(Tensor& tensor) {
  return {tensor.data(), tensor.dtype(), tensor.shape(), dense_strides(tensor.shape())};
}

}  // namespace

const Kernels& real_kernels() {
  static const Kernels kernels = cpu_kernels();
  return kernels;
}

void* Workspace::data() {
  void* start = memory_.data();
  std::size_t room = memory_.size();
  return std::align(Context::kAlignment, room - Context::kAlignment, start, room);
}

View Injector::view(const std::string& name) const {
  return parallel::token_view(call_.tensors.at(name), call_.problem.layout.format);
}

Pieces Injector::pieces(const std::string& name, parallel::Extent extent) const {
  const Problem& problem = call_.problem;
  const TensorSpec* input = problem.signature().input(name);
  const TensorSpec& spec = input != nullptr ? *input : *problem.signature().output(name);
  return parallel::Shards(problem.layout_of(spec), problem.sharding).pieces(call_.rank, extent);
}

void Injector::lose_messages() {
  if (call_.communicator == nullptr) return;
  communicator_ = std::make_unique<ZeroingCommunicator>(*call_.communicator);
  call_.communicator = communicator_.get();
}

void Injector::run_without_writing(const std::vector<std::string>& outputs,
                                   const std::function<bool(int64_t, int64_t)>& chosen) {
  std::vector<std::pair<std::byte*, std::vector<std::byte>>> kept;
  for (const std::string& name : outputs) {
    const View output = view(name);
    const int64_t bytes = output.dim * size_of(output.dtype);
    int64_t sequence = 0;
    for (const Piece& piece : pieces(name, parallel::Extent::padded)) {
      for (int32_t row = 0; row < piece.rows; ++row) {
        if (!chosen(sequence, piece.position(row))) continue;
        for (int32_t head = 0; head < output.heads; ++head) {
          std::byte* at = Rows{output, piece}.address(row, head);
          kept.emplace_back(at, std::vector(at, at + bytes));
        }
      }
      ++sequence;
    }
  }
  run();
  for (const auto& [at, bytes] : kept) std::memcpy(at, bytes.data(), bytes.size());
}

void Injector::run_gathered(const Layout& mistaken) {
  skip();
  const Problem& given = call_.problem;
  Call partition = call_;
  partition.problem = {.op = "partition",
                       .dtype = given.dtype,
                       .layout = given.layout,
                       .sharding = given.sharding,
                       .parameters = {{"c", given.value("c")}},
                       .gradients = true};
  Call unsharded{.problem = given};
  unsharded.problem.layout = mistaken;
  unsharded.problem.sharding = {};
  unsharded.problem.extras.clear();
  Tensor input(given.dtype, {given.layout.rows(), given.integer("c")});
  Tensor output = input.clone();
  for (const auto& [pass, from, to] :
       {std::tuple{Pass::forward, "x", "y"}, {Pass::backward, "dy", "dx"}}) {
    if (!call_.tensors.contains(from)) continue;
    partition.tensors = {{"dy", call_.tensors.at(from)}, {"dx", borrow(input)}};
    run_with_own_workspace(kernels_, partition, Pass::backward);
    unsharded.tensors = {{from, borrow(input)}, {to, borrow(output)}};
    run_with_own_workspace(kernels_, unsharded, pass);
    partition.tensors = {{"x", borrow(output)}, {"y", call_.tensors.at(to)}};
    run_with_own_workspace(kernels_, partition, Pass::forward);
  }
  if (call_.tensors.contains("sum")) compute(SumRows{view("y"), call_.tensors.at("sum").data});
}

void Injector::run() {
  if (finished_) return;
  finished_ = true;
  run_with_own_workspace(kernels_, call_, Pass::forward);
  if (call_.problem.gradients) run_with_own_workspace(kernels_, call_, Pass::backward);
}

Layout as_one_sequence(const Layout& layout) {
  if (layout.sequences() == 0) return layout;
  const int64_t padded = layout.rows() - layout.tail;
  return {.lengths = {padded - layout.padded.back() + layout.lengths.back()},
          .padded = {padded},
          .tail = layout.tail};
}

Layout without_gaps(const Layout& layout) {
  return {
      .lengths = layout.lengths, .padded = layout.lengths, .tail = layout.rows() - layout.tokens()};
}

uint32_t race_order() {
  static std::atomic<uint32_t> calls{0};
  return ++calls * 2654435761U;
}

}  // namespace seamcheck::faults
