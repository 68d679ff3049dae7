// Each typed op beside the names of its signature.
#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "optimized/api/state.hpp"
#include "optimized/parallel/ops.hpp"

namespace seamcheck::optimized {
namespace {

// A bool stands for a flag, for the second of two words, or for an optional tensor. An enum lists
// an option's words in order.
struct Field {
  std::string name;
  std::variant<int64_t*, double*, bool*, std::optional<int64_t>*, std::optional<double>*,
               RollOp::Fill*, Reduction*>
      member;
};

struct Binding {
  std::string op;
  std::vector<Field> fields;
  std::string_view tensors;  // In the order of the op's Tensors.
  std::string_view saved;    // Those of the forward pass that the backward pass reads.
};

// clang-format off
Binding bind(AttentionOp& op) {
  return {"attention",
          {{"hq", &op.hq}, {"hkv", &op.hkv}, {"d", &op.d}, {"dv", &op.dv}, {"scale", &op.scale},
           {"causal", &op.causal}, {"window_left", &op.window_left},
           {"window_right", &op.window_right}, {"align", &op.top_left},
           {"softcap", &op.softcap}, {"sinks", &op.sinks}, {"key_range", &op.key_range}},
          "q k v o lse do dq dk dv sinks dsinks key_range", "q k v o lse sinks key_range"};
}
Binding bind(QsaCompressOp& op) {
  return {"qsa_compress",
          {{"di", &op.di}, {"block_size", &op.block_size}, {"rope_dim", &op.rope_dim},
           {"rope_theta", &op.rope_theta}, {"eps", &op.eps}},
          "k weight k_blocks"};
}
Binding bind(QsaSelectOp& op) {
  return {"qsa_select",
          {{"hi", &op.hi}, {"di", &op.di}, {"block_size", &op.block_size}, {"topk", &op.topk},
           {"weights", &op.weights}},
          "q k_blocks blocks weights"};
}
Binding bind(QsaAttentionOp& op) {
  return {"qsa_attention",
          {{"hq", &op.hq}, {"hkv", &op.hkv}, {"d", &op.d}, {"dv", &op.dv}, {"scale", &op.scale},
           {"block_size", &op.block_size}, {"topk", &op.topk}, {"softcap", &op.softcap},
           {"sinks", &op.sinks}},
          "q k v blocks o lse do dq dk dv sinks dsinks", "q k v blocks o lse sinks"};
}
Binding bind(QsaOp& op) {
  return {"qsa",
          {{"hq", &op.hq}, {"hkv", &op.hkv}, {"d", &op.d}, {"dv", &op.dv}, {"scale", &op.scale},
           {"hi", &op.hi}, {"di", &op.di}, {"block_size", &op.block_size}, {"topk", &op.topk},
           {"rope_dim", &op.rope_dim}, {"rope_theta", &op.rope_theta}, {"eps", &op.eps}},
          "q k v index_q index_k index_q_weight index_k_weight blocks o lse do dq dk dv",
          "q k v blocks o lse"};
}
Binding bind(GdnOp& op) {
  return {"gdn",
          {{"hk", &op.hk}, {"hv", &op.hv}, {"k", &op.k}, {"v", &op.v}, {"scale", &op.scale},
           {"l2norm", &op.l2norm}, {"h0", &op.h0}, {"dht", &op.dht}, {"g_per", &op.channel_decay}},
          "q k v g beta h0 o ht do dht dq dk dv dg dbeta dh0", "q k v g beta h0"};
}
Binding bind(Conv1dOp& op) {
  return {"conv1d",
          {{"c", &op.c}, {"w", &op.w}, {"activation", &op.silu}, {"bias", &op.bias},
           {"x0", &op.x0}, {"xt", &op.xt}, {"dxt", &op.dxt}},
          "x weight bias y dy dx dweight dbias x0 xt dxt dx0", "x weight bias x0"};
}
Binding bind(RopeOp& op) {
  return {"rope",
          {{"h", &op.h}, {"d", &op.d}, {"r", &op.rope_dim}, {"axes", &op.axes},
           {"factor", &op.factor}, {"pairs", &op.adjacent}, {"channels", &op.last_channels},
           {"positions", &op.positions}, {"axis", &op.axis}},
          "x inv_freq positions axis y dy dx", "inv_freq positions axis"};
}
Binding bind(LossOp& op) {
  return {"loss", {{"reduction", &op.reduction}, {"shift", &op.shift}, {"mask", &op.mask}},
          "x mask loss count dloss dx", "mask"};
}
Binding bind(RollOp& op) {
  return {"roll",
          {{"c", &op.c}, {"shift", &op.shift}, {"fill", &op.fill}, {"padding", &op.shift_padding},
           {"sum", &op.sum}},
          "x y sum dy dx"};
}
Binding bind(PartitionOp& op) { return {"partition", {{"c", &op.c}}, "x y dy dx"}; }
// clang-format on

void write_field(const Field& field, Problem& problem) {
  const ParameterSpec* spec = problem.signature().parameter(field.name);
  const auto set = [&](const auto& value) { problem.parameters[field.name] = value; };
  std::visit(
      [&]<class T>(const T* member) {
        if constexpr (std::is_same_v<T, bool>) {
          if (!*member) return;
          if (spec == nullptr) problem.extras.insert(field.name);
          if (spec != nullptr) set(spec->choices.empty() ? Value(int64_t{1}) : spec->choices[1]);
        } else if constexpr (std::is_same_v<T, RollOp::Fill>) {
          std::visit(set, *member);
        } else if constexpr (std::is_enum_v<T>) {
          set(spec->choices.at(static_cast<std::size_t>(*member)));
        } else if constexpr (std::is_arithmetic_v<T>) {
          set(*member);
        } else if (*member) {
          set(**member);
        }
      },
      field.member);
}

void read_field(const Field& field, const Problem& problem) {
  const std::string& name = field.name;
  const ParameterSpec* spec = problem.signature().parameter(name);
  std::visit(
      [&]<class T>(T* member) {
        if constexpr (std::is_same_v<T, bool>) {
          if (spec == nullptr) *member = problem.extras.contains(name);
          if (spec != nullptr)
            *member =
                spec->choices.empty() ? problem.flag(name) : problem.word(name) == spec->choices[1];
        } else if constexpr (std::is_same_v<T, RollOp::Fill>) {
          const bool is_integer = std::holds_alternative<int64_t>(problem.value(name));
          *member = is_integer ? T(problem.integer(name)) : T(problem.real(name));
        } else if constexpr (std::is_enum_v<T>) {
          *member = static_cast<T>(std::ranges::find(spec->choices, problem.word(name)) -
                                   spec->choices.begin());
        } else if constexpr (std::is_same_v<T, double> ||
                             std::is_same_v<T, std::optional<double>>) {
          *member = problem.real(name);
        } else {
          *member = problem.integer(name);
        }
      },
      field.member);
}

template <class Op>
Op op_of(const Problem& problem) {
  Op op{.dtype = problem.dtype};
  for (const Field& field : bind(op).fields) read_field(field, problem);
  if constexpr (requires { op.gradients; }) op.gradients = problem.gradients;
  if constexpr (requires { op.deterministic; }) op.deterministic = problem.deterministic;
  return op;
}

template <class Op>
UntypedPlan::State::Body body_of(const Op& op, void (*pass)(parallel::Rank&, const Op&,
                                                            const typename Op::Tensors&)) {
  return [op, pass](parallel::Rank& rank, std::span<const View> list) {
    typename Op::Tensors tensors;
    std::memcpy(static_cast<void*>(&tensors), list.data(), sizeof tensors);
    pass(rank, op, tensors);
  };
}

template <class Op, class... Others>
UntypedPlan plan_among(const Kernels& kernels, const Problem& problem, const Pack& pack) {
  if (Op op; bind(op).op == problem.op) return make_plan(kernels, op_of<Op>(problem), pack);
  if constexpr (sizeof...(Others) > 0) return plan_among<Others...>(kernels, problem, pack);
  throw Unsupported(fmt::format("{} has no kernels", problem.op));
}

}  // namespace

template <class Op>
UntypedPlan make_plan(const Kernels& kernels, const Op& op, const Pack& pack) {
  Op given = op;
  const Binding binding = bind(given);
  Problem problem{.op = binding.op, .dtype = op.dtype};
  for (const Field& field : binding.fields) write_field(field, problem);
  if constexpr (requires { op.gradients; }) problem.gradients = op.gradients;
  if constexpr (requires { op.deterministic; }) problem.deterministic = op.deterministic;
  auto state = std::make_shared<UntypedPlan::State>(kernels, std::move(problem), pack,
                                                    binding.tensors, binding.saved);
  const Op with_defaults = op_of<Op>(state->problem);
  state->bodies[0] = body_of(with_defaults, parallel::forward);
  if constexpr (requires { op.gradients; })
    state->bodies[1] = body_of(with_defaults, parallel::backward);
  return UntypedPlan(std::move(state));
}

template UntypedPlan make_plan(const Kernels&, const AttentionOp&, const Pack&);
template UntypedPlan make_plan(const Kernels&, const QsaCompressOp&, const Pack&);
template UntypedPlan make_plan(const Kernels&, const QsaSelectOp&, const Pack&);
template UntypedPlan make_plan(const Kernels&, const QsaAttentionOp&, const Pack&);
template UntypedPlan make_plan(const Kernels&, const QsaOp&, const Pack&);
template UntypedPlan make_plan(const Kernels&, const GdnOp&, const Pack&);
template UntypedPlan make_plan(const Kernels&, const Conv1dOp&, const Pack&);
template UntypedPlan make_plan(const Kernels&, const RopeOp&, const Pack&);
template UntypedPlan make_plan(const Kernels&, const LossOp&, const Pack&);
template UntypedPlan make_plan(const Kernels&, const RollOp&, const Pack&);
template UntypedPlan make_plan(const Kernels&, const PartitionOp&, const Pack&);

UntypedPlan plan_by_name(const Kernels& kernels, const Problem& problem, const Pack& pack) {
  return plan_among<AttentionOp, QsaCompressOp, QsaSelectOp, QsaAttentionOp, QsaOp, GdnOp, Conv1dOp,
                    RopeOp, LossOp, RollOp, PartitionOp>(kernels, problem, pack);
}

}  // namespace seamcheck::optimized
