#include "optimized/c/interface.h"

#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "optimized/c/device.hpp"
#include "optimized/c/pass_plan.hpp"

struct SeamcheckPlan {
  seamcheck::optimized::c::PassPlan plan;
  int card = 0;
  int rank = 0;
  int ranks = 1;
};

namespace seamcheck::optimized::c {
namespace {

using Json = nlohmann::json;

thread_local std::string reply;

template <class Work>
int guarded(const Work& work) {
  const auto fail = [](const std::exception& error, int status) {
    reply = error.what();
    return status;
  };
  try {
    work();
    return SEAMCHECK_KERNELS_DONE;
  } catch (const InvalidInput& error) {
    return fail(error, SEAMCHECK_KERNELS_INVALID);
  } catch (const Unsupported& error) {
    return fail(error, SEAMCHECK_KERNELS_UNSUPPORTED);
  } catch (const std::exception& error) {
    return fail(error, SEAMCHECK_KERNELS_FAILED);
  }
}

// Enumerations cross as their numbers.
Json describe(const Signature& op) {
  Json json = {{"has_key_layout", op.has_key_layout}, {"moves_rows", op.moves_rows}};
  for (const ParameterSpec& spec : op.parameters) {
    const Json fallback = std::visit([](const auto& value) { return Json(value); }, spec.fallback);
    json["parameters"].push_back({spec.name, spec.kind, spec.derive ? Json() : fallback});
  }
  for (const auto& [side, specs] : {std::pair{"inputs", &op.inputs}, {"outputs", &op.outputs}}) {
    for (const TensorSpec& spec : *specs) {
      json[side].push_back({spec.name, spec.axis, spec.dims, spec.storage, spec.gradient_of,
                            spec.optional, spec.whole, spec.optional_dim.name});
    }
  }
  return json;
}

std::string text(const Json& json) { return json.get<std::string>(); }

// Offsets are there only over several ranks. Without them this gives the fullest layout.
Layout layout_from(const Json& pack, Format format) {
  const auto tokens = pack.at("tokens").get<int64_t>();
  const auto sequences = pack.at("sequences").get<int64_t>();
  if (sequences < 1 || sequences > kMaxSequences) {
    throw InvalidInput("there must be 1 to " + std::to_string(kMaxSequences) + " sequences");
  }
  Layout layout{.format = format, .padded = Shape(sequences, format == Format::thd ? 0 : tokens)};
  layout.padded[0] = tokens;
  layout.lengths = pack.value("seqlens", layout.padded);
  if (pack.contains("cu_seqlens")) {
    const auto offsets = pack.at("cu_seqlens").get<Shape>();
    const Shape padded = pack.value("cu_seqlens_padded", offsets);
    layout.lengths = lengths_of("cu_seqlens", offsets);
    layout.padded = lengths_of("cu_seqlens_padded", padded);
    layout.tail = tokens - padded.back();
    if (layout.tail < 0) {
      throw InvalidInput("the offsets end at " + std::to_string(padded.back()) +
                         ", but all ranks together have " + std::to_string(tokens) + " rows");
    }
  }
  return layout;
}

Problem problem_from(const Json& request) {
  const Format format = parse_format(text(request.at("format")));
  const Json& packs = request.at("packs");
  Problem problem{.op = text(request.at("op")),
                  .dtype = parse_dtype(text(request.at("dtype"))),
                  .layout = layout_from(packs.at(0), format),
                  .sharding = {.cp = request.at("ranks").get<int>(),
                               .partition = parse_partition(text(request.at("partition")))},
                  .gradients = request.at("gradients").get<bool>(),
                  .deterministic = request.at("deterministic").get<bool>()};
  if (packs.size() > 1) problem.key_layout = layout_from(packs.at(1), format);
  if (problem.sharding.ranks() > 1 && problem.key_layout == problem.layout) {
    problem.key_layout.reset();
  }
  for (const auto& [name, value] : request.at("parameters").items()) problem.set(name, text(value));
  for (const Json& name : request.at("extras")) problem.extras.insert(text(name));
  return problem;
}

Pack pack_from(const Json& request, const Problem& problem) {
  if (problem.sharding.ranks() > 1) {
    return Shard{problem.layout, problem.sharding, request.at("rank").get<int>(), problem.scheme,
                 problem.key_layout};
  }
  const auto longest = [&](std::size_t layout, int64_t tokens) {
    return request.at("packs").at(layout).value("longest", tokens);
  };
  const int64_t tokens = problem.layout.axis_length();
  Capacity capacity{tokens, problem.layout.sequences(), longest(0, tokens), problem.layout.format};
  if (problem.key_layout) {
    capacity.key_tokens = problem.keys().axis_length();
    capacity.key_longest = longest(1, *capacity.key_tokens);
  }
  return capacity;
}

SeamcheckPlan plan_from(const Json& request) {
  const Problem problem = problem_from(request);
  validate(problem);
  std::vector<NamedTensor> tensors;
  for (const Json& tensor : request.at("tensors")) {
    tensors.push_back({text(tensor.at("name")),
                       {reinterpret_cast<void*>(tensor.at("alignment").get<std::uintptr_t>()),
                        parse_dtype(text(tensor.at("dtype"))), tensor.at("shape").get<Shape>(),
                        tensor.at("strides").get<Shape>()}});
  }
  const int card = request.at("card").get<int>();
  use_device(card, 0);
  const Pass pass = request.at("backward").get<bool>() ? Pass::backward : Pass::forward;
  return {{device_kernels(), problem, pack_from(request, problem), pass, tensors},
          card,
          request.at("rank").get<int>(),
          problem.sharding.ranks()};
}

class CallbackCommunicator : public Communicator {
 public:
  CallbackCommunicator(const SeamcheckPlan& plan, const SeamcheckKernelsRun& run)
      : plan_(plan), run_(run) {}

  int rank() const override { return plan_.rank; }
  int size() const override { return plan_.ranks; }

  void start(std::span<const Transfer> sends, std::span<const Transfer> receives,
             void* /*stream*/) override {
    std::vector<SeamcheckKernelsTransfer> all;
    for (const auto& transfers : {sends, receives}) {
      for (const Transfer& one : transfers) all.push_back({one.peer, one.data, one.bytes});
    }
    check(run_.start(all.data(), sends.size(), all.data() + sends.size(), receives.size()));
  }
  void wait(void* /*stream*/) override { check(run_.wait()); }

 private:
  static void check(int status) {
    if (status != 0) throw CommunicationError("a transfer failed");
  }

  const SeamcheckPlan& plan_;
  const SeamcheckKernelsRun& run_;
};

}  // namespace
}  // namespace seamcheck::optimized::c

using namespace seamcheck::optimized::c;

const char* seamcheck_kernels_reply() { return reply.c_str(); }

int seamcheck_kernels_signatures() {
  return guarded([] {
    Json ops;
    for (const seamcheck::Signature& op : seamcheck::signatures()) ops[op.name] = describe(op);
    reply = ops.dump();
  });
}

int seamcheck_kernels_plan(const char* request, SeamcheckPlan** plan) {
  return guarded([&] {
    auto made = std::make_unique<SeamcheckPlan>(plan_from(Json::parse(request)));
    reply = Json::array({made->plan.workspace_bytes(), made->plan.copied()}).dump();
    *plan = made.release();
  });
}

void seamcheck_kernels_release(SeamcheckPlan* plan) { delete plan; }

int seamcheck_kernels_run(const SeamcheckPlan* plan, const SeamcheckKernelsRun* run) {
  return guarded([&] {
    use_device(plan->card, static_cast<int>(run->threads));
    CallbackCommunicator communicator(*plan, *run);
    plan->plan.run(reinterpret_cast<void* const*>(run + 1), run->workspace, run->stream,
                   &communicator);
  });
}
