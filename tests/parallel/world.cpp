#include "tests/parallel/world.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "core/text.hpp"
#include "harness/transport/thread_ranks.hpp"
#include "optimized/api/backend.hpp"
#include "reference/placement.hpp"

namespace seamcheck::test {
namespace {

class CountingCommunicator : public Communicator {
 public:
  CountingCommunicator(Communicator& inner, Traffic& traffic) : inner_(inner), traffic_(traffic) {}

  int rank() const override { return inner_.rank(); }
  int size() const override { return inner_.size(); }
  void wait(void* stream) override { inner_.wait(stream); }

  void start(std::span<const Transfer> sends, std::span<const Transfer> receives,
             void* stream) override {
    ++traffic_.batches;
    for (const Transfer& send : sends) traffic_.bytes_sent += send.bytes;
    for (const Transfer& receive : receives) {
      traffic_.inboxes[receive.data] = std::max(traffic_.inboxes[receive.data], receive.bytes);
    }
    inner_.start(sends, receives, stream);
  }

 private:
  Communicator& inner_;
  Traffic& traffic_;
};

double input_value(const std::string& name, int64_t index, double uniform) {
  if (name == "key_range") return index % 2 == 0 ? 3 + 4 * uniform : 16 + 9 * uniform;
  if (name == "mask") return uniform > 0 ? 1 : 0;
  if (name == "g") return -0.05 * std::abs(uniform);  // Slow, so that a lost state shows.
  return name == "beta" ? 0.3 * std::abs(uniform) : uniform;
}

Tensor poisoned(DType dtype, const Shape& shape) {
  Tensor tensor(dtype, shape);
  std::fill_n(tensor.data(), tensor.bytes(), std::byte{0x7F});
  return tensor;
}

void run_rank(const Problem& problem, TensorMap& tensors, Communicator& communicator) {
  Call call = call_without_data(problem, communicator.rank());
  for (auto& [name, tensor] : call.tensors) tensor.data = tensors.at(name).data();
  call.workspace_bytes = cpu_backend().workspace_bytes(call);
  const transport::Handle workspace = transport::host_device().allocate(call.workspace_bytes);
  std::memset(workspace.get(), 0xFF, call.workspace_bytes);
  call.workspace = workspace.get();
  call.communicator = &communicator;
  cpu_backend().run(call);
}

}  // namespace

Problem problem_of(const std::string& op, const std::string& settings, const Layout& layout,
                   const Sharding& sharding) {
  Problem problem{.op = op, .dtype = DType::fp32, .layout = layout, .sharding = sharding};
  problem.gradients = problem.signature().has_gradients();
  for (const std::string& setting : split(settings, " ")) {
    const std::vector<std::string> parts = split(setting, "=");
    if (parts.size() == 1) {
      problem.extras.insert(setting);
    } else if (parts[0] == "scheme") {
      problem.scheme = parse_scheme(parts[1]);
    } else {
      problem.set(parts[0], parts[1]);
    }
  }
  return problem;
}

TensorMap random_inputs(const Problem& problem) {
  std::mt19937 generator(1);
  std::uniform_real_distribution<double> uniform(-1, 1);
  TensorMap inputs;
  for (const TensorSpec* spec : problem.inputs()) {
    Tensor packed(problem.dtype_of(*spec), reference::packed_shape(problem, *spec));
    for (int64_t i = 0; i < packed.size(); ++i) {
      packed.set(i, input_value(spec->name, i, uniform(generator)));
    }
    inputs[spec->name] =
        spec->has_tokens() ? reference::Placement(problem, *spec).unpack(packed, NAN) : packed;
  }
  return inputs;
}

const Backend& cpu_backend() {
  static const auto backend = optimized::make_backend("cpu", optimized::cpu_kernels());
  return *backend;
}

Call call_without_data(const Problem& problem, int rank) {
  Call call{.problem = problem, .rank = rank};
  for (const auto& specs : {problem.inputs(), problem.outputs()}) {
    for (const TensorSpec* spec : specs) {
      const Shape shape = problem.shard_shape(*spec);
      call.tensors[spec->name] = {nullptr, problem.dtype_of(*spec), shape, dense_strides(shape)};
    }
  }
  return call;
}

Results run_world(const Problem& problem, const TensorMap& inputs) {
  static transport::ThreadRanks threads;
  const int ranks = problem.sharding.ranks();
  const reference::Placement placement(problem.layout, problem.sharding);
  std::vector<TensorMap> tensors(ranks, inputs);
  for (int rank = 0; rank < ranks; ++rank) {
    for (const TensorSpec* spec : problem.inputs()) {
      if (!spec->is_sharded()) continue;
      tensors[rank][spec->name] = placement.shard(inputs.at(spec->name), rank);
    }
    for (const TensorSpec* spec : problem.outputs()) {
      tensors[rank][spec->name] = poisoned(problem.dtype_of(*spec), problem.shard_shape(*spec));
    }
  }
  Results results{.traffic = std::vector<Traffic>(ranks)};
  threads.run(ranks, [&](Communicator& communicator, void* /*stream*/) {
    CountingCommunicator counting(communicator, results.traffic[communicator.rank()]);
    run_rank(problem, tensors[communicator.rank()], counting);
  });
  for (const TensorSpec* spec : problem.outputs()) {
    std::vector<Tensor>& copies = results.outputs[spec->name];
    for (const TensorMap& of_rank : tensors) copies.push_back(of_rank.at(spec->name));
    if (spec->is_sharded()) copies = {placement.gather(copies)};
  }
  return results;
}

}  // namespace seamcheck::test
