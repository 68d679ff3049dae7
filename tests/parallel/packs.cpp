#include "tests/parallel/packs.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "cases/fill.hpp"
#include "reference/placement.hpp"
#include "reference/reference.hpp"

namespace seamcheck::test {
namespace {

using namespace optimized;

void expect_right(const TensorSpec& spec, const Tensor& got, const reference::Expected& expected) {
  ASSERT_EQ(got.shape(), expected.value.shape());
  const int64_t width =
      spec.comparison == Comparison::element || spec.comparison == Comparison::exact
          ? 1
          : got.shape().back();
  for (int64_t row = 0; row * width < got.size(); ++row) {
    if (spec.comparison == Comparison::selection) {
      const auto verdict =
          expected.judge_selection(row, got.as<int32_t>().subspan(row * width, width));
      ASSERT_LE(verdict.ratio, 1) << "row " << row << ": " << verdict.reason;
      continue;
    }
    double squares = 0;
    for (int64_t i = row * width; i < (row + 1) * width; ++i) {
      const double error = got.get(i) - expected.value.get(i);
      if (got.get(i) != expected.value.get(i)) squares += error * error;
    }
    if (squares == 0) continue;
    const double limit = spec.comparison == Comparison::exact ? 0 : expected.limit.get(row);
    ASSERT_LE(std::sqrt(squares / static_cast<double>(width)), limit) << "row " << row;
  }
}

// A plan's tensors, offsets and workspace on a device.
class Buffers {
 public:
  Buffers(const UntypedPlan& plan, const std::vector<Layout>& packs, transport::Device& device,
          void* stream)
      : plan_(plan), device_(device), views_(plan.tensors().begin(), plan.tensors().end()) {
    for (View& view : views_) view.data = view.present() ? allocate(bytes_of(view)) : nullptr;
    run_.workspace_bytes =
        std::max(plan.workspace_bytes(Pass::forward), plan.workspace_bytes(Pass::backward));
    run_.workspace = allocate(run_.workspace_bytes);
    run_.stream = stream;
    for (int32_t*& list : lists_)
      list = static_cast<int32_t*>(allocate((packs[0].sequences() + 1) * sizeof(int32_t)));
    const bool has_gaps =
        std::ranges::any_of(packs, [](const Layout& pack) { return pack.lengths != pack.padded; });
    run_.offsets = packs[0].format == Format::thd
                       ? Offsets{lists_[0], has_gaps ? lists_[1] : nullptr}
                       : Offsets{.seqlens = lists_[2]};
  }

  void queue(Pass pass) {
    Context context(run_.workspace, run_.workspace_bytes, run_.stream);
    plan_.queue(pass, views_, run_, context);
  }

  // Outputs and workspace get junk.
  void load(const Case& c, const TensorMap& inputs) {
    const Layout& pack = c.problem.layout;
    const std::array lists{offsets_of(pack.lengths), offsets_of(pack.padded), pack.lengths};
    for (std::size_t i = 0; i < lists.size(); ++i) {
      const std::vector<int32_t> narrow(lists[i].begin(), lists[i].end());
      copy(lists_[i], narrow.data(), narrow.size() * sizeof(int32_t));
    }
    device_.fill(run_.workspace, 0xFE, run_.workspace_bytes, run_.stream);
    for (const View& view : views_) {
      if (view.present()) device_.fill(view.data, 0xFF, bytes_of(view), run_.stream);
    }
    for (const TensorSpec* spec : c.problem.inputs()) {
      Tensor input = inputs.at(spec->name);
      if (spec->has_tokens())
        input = reference::Placement(c.problem, *spec).unpack(input, poison_value(c, *spec));
      copy(data_of(*spec), input.data(), input.bytes());
    }
  }

  // Packed, once its padding is checked.
  Tensor output(const Problem& problem, const TensorSpec& spec) {
    Tensor whole(problem.dtype_of(spec), problem.whole_shape(spec));
    copy(whole.data(), data_of(spec), whole.bytes());
    if (!spec.has_tokens()) return whole;
    const reference::Placement placement(problem, spec);
    Tensor packed = placement.pack(whole);
    const Tensor padded = placement.unpack(packed, spec.padding);
    EXPECT_TRUE(std::equal(whole.data(), whole.data() + whole.bytes(), padded.data()))
        << "the padding of " << spec.name;
    return packed;
  }

 private:
  static std::size_t bytes_of(const View& view) {
    return view.batch * size_of(view.dtype) * view.tokens * view.heads * view.dim;
  }
  void* allocate(std::size_t bytes) { return memory_.emplace_back(device_.allocate(bytes)).get(); }

  void copy(void* to, const void* from, std::size_t bytes) {
    if (bytes > 0) device_.copy(to, from, bytes, run_.stream);
    device_.synchronize(run_.stream);
  }

  void* data_of(const TensorSpec& spec) const {
    std::size_t i = 0;
    while (plan_.spec(i) != &spec) ++i;
    return views_[i].data;
  }

  const UntypedPlan& plan_;
  transport::Device& device_;
  std::vector<View> views_;
  std::vector<transport::Handle> memory_;
  std::array<int32_t*, 3> lists_{};
  Run run_;
};

}  // namespace

std::vector<TypedOp> typed_ops(int64_t head_size) {
  const int64_t d = head_size;
  const auto with = [d](const char* text) { return fmt::format(fmt::runtime(text), d, 2 * d); };
  return {{AttentionOp{.hq = 4, .hkv = 2, .d = d, .causal = true},
           with("attention hq=4 hkv=2 d={0} causal=1 grad=1")},
          {AttentionOp{.hq = 4,
                       .hkv = 1,
                       .d = d,
                       .scale = 0.05,
                       .window_left = 70,
                       .window_right = 3,
                       .deterministic = true},
           with("attention hq=4 d={0} scale=0.05 window_left=70 window_right=3 grad=1")},
          {QsaCompressOp{.di = d, .rope_dim = 8}, with("qsa_compress di={0} rope_dim=8")},
          {QsaSelectOp{.hi = 4, .di = d, .topk = 8}, with("qsa_select di={0} topk=8")},
          {QsaAttentionOp{.hq = 2, .hkv = 1, .d = 2 * d, .topk = 8},
           with("qsa_attention d={1} topk=8 grad=1")},
          {QsaOp{.hq = 2, .hkv = 1, .d = 2 * d, .hi = 4, .di = d, .topk = 8, .rope_dim = 8},
           with("qsa d={1} di={0} topk=8 rope_dim=8 grad=1")},
          {GdnOp{.hk = 1, .hv = 2, .k = d, .l2norm = true, .h0 = true, .dht = true},
           with("gdn k={0} l2norm=1 with=h0,dht grad=1")},
          {GdnOp{.dtype = DType::fp16, .hk = 1, .hv = 1, .k = d},
           with("gdn dtype=fp16 hv=1 k={0} grad=1")},
          {Conv1dOp{.c = d, .silu = true, .bias = true},
           with("conv1d c={0} activation=silu with=bias grad=1")},
          {Conv1dOp{.c = 3, .w = 7}, "conv1d c=3 w=7 grad=1"},
          {RollOp{.c = 3, .shift = 2, .fill = 0.5}, "roll dtype=bf16 c=3 shift=2 fill=0.5 grad=1"},
          {RollOp{.dtype = DType::int64, .fill = -100, .shift_padding = true, .gradients = false},
           "roll dtype=int64 c=1 fill=-100 padding=shift"},
          {PartitionOp{.c = 8}, "partition dtype=bf16 c=8 grad=1"}};
}

std::vector<TypedOp> typed_ops_with_features(int64_t head_size) {
  const int64_t d = head_size;
  const auto with = [d](const char* text) { return fmt::format(fmt::runtime(text), d, 2 * d); };
  return {{AttentionOp{.hq = 4, .hkv = 2, .d = d, .softcap = 2, .sinks = true, .key_range = true},
           with("attention hq=4 hkv=2 d={0} softcap=2 with=sinks,key_range grad=1")},
          {QsaSelectOp{.hi = 4, .di = d, .block_size = 1, .topk = 8, .weights = true},
           with("qsa_select di={0} block_size=1 topk=8 with=weights")},
          {QsaAttentionOp{.hq = 2, .hkv = 1, .d = 2 * d, .topk = 8, .softcap = 2, .sinks = true},
           with("qsa_attention d={1} topk=8 softcap=2 with=sinks grad=1")},
          {GdnOp{.hk = 1, .hv = 2, .k = d, .h0 = true, .channel_decay = true},
           with("gdn k={0} g_per=channel with=h0 grad=1")},
          {Conv1dOp{.c = d, .silu = true, .x0 = true, .xt = true, .dxt = true},
           with("conv1d c={0} activation=silu with=x0,xt,dxt grad=1")},
          {RopeOp{.h = 3, .d = d, .rope_dim = 8, .factor = 1.25, .last_channels = true},
           with("rope h=3 d={0} r=8 factor=1.25 channels=last grad=1")},
          {RopeOp{.h = 1, .d = d, .adjacent = true, .positions = true, .axis = true, .axes = 3},
           with("rope h=1 d={0} pairs=adjacent with=positions,axis grad=1")},
          {LossOp{.reduction = Reduction::sequence_mean, .shift = -1, .mask = true},
           "loss dtype=fp32 reduction=sequence_mean shift=-1 with=mask grad=1"}};
}

std::vector<std::vector<Layout>> packs_of(int64_t tokens) {
  const int64_t part = tokens / 8;
  const auto thd = [&](const std::vector<int64_t>& lengths, int64_t gap) {
    Layout pack{.lengths = lengths, .padded = lengths};
    for (int64_t& rows : pack.padded) rows += gap;
    pack.tail = tokens - pack.axis_length();
    return pack;
  };
  const auto batched = [&](Format format, const std::vector<int64_t>& lengths) {
    return Layout{format, lengths, std::vector(lengths.size(), 3 * part)};
  };
  return {{thd({part, 1, 0, 2 * part + 3, 17}, 0), thd({tokens, 0, 0, 0, 0}, 0),
           thd({0, 5 * part + 1, 2 * part + 1, 0, 0}, 0), thd({0, 0, 0, 0, 0}, 0),
           thd({0, 0, 0, 0, 5}, 0)},
          {thd({3, 2, 1}, 0), thd({2 * part - 1, 0, 5 * part}, 5)},
          {thd({tokens}, 0), thd({part + 1}, 2)},
          {batched(Format::bshd, {3 * part, 1}), batched(Format::bshd, {0, 2 * part + 1})},
          {batched(Format::sbhd, {2, part}), batched(Format::sbhd, {3 * part, part - 1})}};
}

void expect_plan_serves(const TypedOp& op, const std::vector<Layout>& packs, const Kernels& kernels,
                        transport::Device& device, void* stream, const Recorder& record) {
  const UntypedPlan plan = op.plan(kernels, {.tokens = packs[0].axis_length(),
                                             .sequences = packs[0].sequences(),
                                             .format = packs[0].format});
  Buffers buffers(plan, packs, device, stream);
  Case c = parse_case(op.descriptor + " lens=8");
  std::function<void()> repeat;
  for (const Layout& pack : packs) {
    c.problem.layout = pack;
    SCOPED_TRACE(describe(c));
    TensorMap inputs = make_inputs(c);
    buffers.load(c, inputs);
    if (!repeat) {
      repeat = record([&] {
        buffers.queue(Pass::forward);
        if (c.problem.gradients) buffers.queue(Pass::backward);
      });
    }
    repeat();
    TensorMap outputs;
    for (const TensorSpec* spec : c.problem.outputs()) {
      outputs[spec->name] = buffers.output(c.problem, *spec);
      if (spec->feeds_reference) inputs[spec->name] = outputs[spec->name];
    }
    const reference::Results expected = reference::evaluate(c.problem, inputs);
    for (const TensorSpec* spec : c.problem.outputs()) {
      SCOPED_TRACE(spec->name);
      expect_right(*spec, outputs.at(spec->name), expected.at(spec->name));
    }
  }
}

}  // namespace seamcheck::test
