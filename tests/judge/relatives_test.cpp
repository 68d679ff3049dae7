// The split probe, and the causes of the convolution's cache, weighted selection and channel gates.
#include <gmock/gmock.h>

#include <cmath>

#include "cases/fill.hpp"
#include "harness/backends/backends.hpp"
#include "harness/judge/case_runner.hpp"
#include "harness/judge/hypothesis.hpp"

namespace seamcheck {
namespace {

using testing::HasSubstr;

// The CPU backend, with a function around each of its calls.
class Wrapped : public Executor {
 public:
  using Run = std::function<Outcome(Executor&, const Job&, std::span<std::byte> arena)>;
  explicit Wrapped(Run run) : run_(std::move(run)) {}

  const BackendInfo& info() const override { return real_->info(); }
  Outcome supports(const Job& job) override { return real_->supports(job); }
  std::span<std::byte> arena(std::size_t bytes) override { return arena_ = real_->arena(bytes); }
  Outcome run(const Job& job) override { return run_(*real_, job, arena_); }

 private:
  Run run_;
  std::unique_ptr<Executor> real_ = open_backend({.backend = "cpu"})(1);
  std::span<std::byte> arena_;
};

Verdict judge_with(const std::string& descriptor, const Wrapped::Run& run) {
  Wrapped backend(run);
  return CaseRunner(backend).judge(parse_case(descriptor), true);
}

// Reads zeros for the input `name` in calls of two tokens.
Wrapped::Run forgetting(const std::string& name) {
  return [name](Executor& real, const Job& job, std::span<std::byte> arena) {
    const auto slot = std::ranges::find(job.ranks[0].slots, name, &Slot::name);
    if (job.problem.layout.tokens() != 2 || slot == job.ranks[0].slots.end()) return real.run(job);
    const auto bytes =
        arena.subspan(slot->offset, element_count(slot->shape) * size_of(slot->dtype));
    const std::vector<std::byte> given(bytes.begin(), bytes.end());
    std::ranges::fill(bytes, std::byte{0});
    Outcome outcome = real.run(job);
    std::ranges::copy(given, bytes.begin());
    return outcome;
  };
}

TEST(Split, FindsAStateThatIsLostBetweenTwoCalls) {
  for (const auto& [op, state] : {std::pair{"gdn", "h0"}, {"conv1d", "x0"}}) {
    const std::string descriptor = op + std::string(" lens=70");
    EXPECT_EQ(judge_with(descriptor, forgetting(state)).status, Status::pass);
    const Verdict verdict = judge_with(descriptor + " probe=split", forgetting(state));
    ASSERT_EQ(verdict.status, Status::fail) << op;
    EXPECT_EQ(verdict.findings[0].check, Check::split);
    EXPECT_THAT(verdict.reason, HasSubstr("the first with lens=68"));
    EXPECT_THAT(verdict.diagnosis.cause, HasSubstr("starts afresh at position 68"));
  }
}

TEST(Split, FindsAGradientThatIsLostBetweenTwoCalls) {
  for (const auto& [op, gradient] : {std::pair{"gdn", "dht"}, {"conv1d", "dxt"}}) {
    const std::string descriptor = op + std::string(" lens=70 probe=split");
    EXPECT_EQ(judge_with(descriptor, forgetting(gradient)).status, Status::pass);
    EXPECT_THAT(judge_with(descriptor + " grad=1", forgetting(gradient)).kind(),
                HasSubstr("split of d"));
  }
}

TEST(Split, NeverPassesWithoutACut) {
  const auto taking_multiples_of = [](int64_t step) {
    return [step](Executor& real, const Job& job, std::span<std::byte> /*arena*/) {
      if (job.problem.layout.tokens() % step == 0) return real.run(job);
      return Outcome{Outcome::Kind::unsupported, "no such length"};
    };
  };
  EXPECT_EQ(judge_with("gdn lens=128 probe=split", taking_multiples_of(64)).status, Status::pass);
  const Verdict uncut = judge_with("gdn lens=128 probe=split", taking_multiples_of(128));
  EXPECT_EQ(uncut.status, Status::unsupported);
  EXPECT_EQ(uncut.reason, "the call cannot be split: no such length");
  for (const char* stateless : {"attention probe=split", "conv1d w=1 probe=split"}) {
    EXPECT_EQ(judge_with(stateless, taking_multiples_of(1)).status, Status::unsupported);
  }
}

// A call on a pack without padding, whose outputs are the reference's until a test changes them.
class Mistake {
 public:
  explicit Mistake(const std::string& descriptor) : c_(parse_case(descriptor)) {
    observation_ = {.problem = c_.problem, .inputs = make_inputs(c_)};
    compute(observation_.inputs);
  }

  const Tensor& input(const std::string& name) const { return observation_.inputs.at(name); }
  Tensor& output(const std::string& name) { return observation_.outputs.at(name)[0]; }

  // The implementation takes element i of an input for value(input, i).
  Mistake& reads(const std::string& name, double (*value)(const Tensor&, int64_t)) {
    TensorMap inputs = observation_.inputs;
    inputs[name] = input(name).clone();
    for (int64_t i = 0; i < input(name).size(); ++i) inputs[name].set(i, value(input(name), i));
    compute(inputs);
    return *this;
  }

  std::string cause() const {
    const judge::Geometry geometry(c_.problem);
    const reference::Results results = judge::evaluate(observation_);
    const auto errors = judge::measure(observation_, geometry, results);
    if (std::ranges::none_of(errors, &judge::OutputErrors::failed)) return "it passes";
    return judge::diagnose(observation_, geometry, results, errors).cause_id;
  }

 private:
  void compute(const TensorMap& inputs) {
    for (const auto& [name, expected] : reference::evaluate(c_.problem, inputs)) {
      observation_.outputs[name] = {expected.value};
    }
  }

  Case c_;
  Observation observation_;
};

TEST(Causes, OfChannelGates) {
  const Mistake kda("gdn lens=40,3 hv=2 k=8 g_per=channel with=h0,dht grad=1");
  const auto cause = [&](double (*g)(const Tensor&, int64_t)) {
    return Mistake(kda).reads("g", g).cause();
  };
  EXPECT_EQ(cause([](const Tensor& g, int64_t i) { return g.get(i / 8 * 8); }),
            "gate_of_first_channel");
  EXPECT_EQ(cause([](const Tensor& g, int64_t i) {
              double sum = 0;
              for (int64_t j = 0; j < 8; ++j) sum += g.get(i / 8 * 8 + j);
              return sum / 8;
            }),
            "gate_averaged");
  EXPECT_EQ(
      cause([](const Tensor& g, int64_t i) { return g.get(i / 16 * 16 + i % 8 * 2 + i / 8 % 2); }),
      "gate_transposed");
  EXPECT_EQ(cause([](const Tensor& g, int64_t i) { return g.get(i ^ 1); }), "");
}

TEST(Causes, OfAGateOnTheValuesAxis) {
  // No change of the inputs makes this mistake, so its recurrence is written out.
  Mistake mistake("gdn lens=9 hv=1 k=8 scale=1 g_per=channel with=h0");
  const auto at = [&](const char* name, int64_t i) { return mistake.input(name).get(i); };
  std::vector<double> s = mistake.input("h0").values();
  for (int64_t t = 0; t < 9; ++t) {
    for (int64_t j = 0; j < 8; ++j) {
      double r = at("v", t * 8 + j);
      double o = 0;
      for (int64_t i = 0; i < 8; ++i) {
        s[i * 8 + j] *= std::exp(at("g", t * 8 + j));
        r -= s[i * 8 + j] * at("k", t * 8 + i);
      }
      for (int64_t i = 0; i < 8; ++i) {
        s[i * 8 + j] += at("beta", t) * at("k", t * 8 + i) * r;
        o += s[i * 8 + j] * at("q", t * 8 + i);
      }
      mistake.output("o").set(t * 8 + j, o);
    }
  }
  mistake.output("ht") = Tensor(DType::fp32, {1, 1, 8, 8}, s);
  EXPECT_EQ(mistake.cause(), "gate_on_values");
}

TEST(Causes, OfABetaPastOne) {
  const auto clamped = [](const Tensor& beta, int64_t i) { return std::min(beta.get(i), 1.0); };
  EXPECT_EQ(Mistake("gdn k=8 data=overshoot grad=1").reads("beta", clamped).cause(),
            "beta_clamped");
}

TEST(Causes, OfTheIndexersWeights) {
  const Mistake dsa("qsa_select lens=40 hi=4 di=8 block_size=1 topk=5 with=weights");
  const auto cause = [&](double (*weight)(const Tensor&, int64_t)) {
    return Mistake(dsa).reads("weights", weight).cause();
  };
  EXPECT_EQ(cause([](const Tensor& /*w*/, int64_t /*i*/) { return 1.0; }), "input_ignored");
  EXPECT_EQ(cause([](const Tensor& w, int64_t i) { return std::abs(w.get(i)); }),
            "weights_unsigned");
  EXPECT_EQ(cause([](const Tensor& w, int64_t i) { return w.get(i ^ 1); }), "");
}

TEST(Causes, OfTheConvolutionsCache) {
  // Entry (sequence, channel, slot) of xt, where the first sequence has 1 token and the second 9.
  const auto cause = [](double (*entry)(Mistake&, int64_t, int64_t, int64_t)) {
    Mistake mistake("conv1d lens=1,9 c=8 activation=silu with=x0,xt");
    Tensor xt = mistake.output("xt").clone();
    for (int64_t i = 0; i < xt.size(); ++i) xt.set(i, entry(mistake, i / 24, i / 3 % 8, i % 3));
    mistake.output("xt") = xt;
    return mistake.cause();
  };
  EXPECT_EQ(cause([](Mistake& m, int64_t n, int64_t c, int64_t j) {
              return n == 0 && j < 2 ? 0 : m.output("xt").get(n * 24 + c * 3 + j);
            }),
            "cache_of_short_piece");
  EXPECT_EQ(cause([](Mistake& m, int64_t n, int64_t c, int64_t j) {
              const int64_t row = n * 9 - 2 + j;
              return row < 0 ? m.output("xt").get(c * 3 + j) : m.output("y").get(row * 8 + c);
            }),
            "cache_of_outputs");
  EXPECT_EQ(cause([](Mistake& m, int64_t n, int64_t c, int64_t j) {
              return n == 0 ? m.input("x0").get(c * 3 + j) : m.input("x").get((6 + j) * 8 + c);
            }),
            "cache_ends_early");
  EXPECT_EQ(cause([](Mistake& m, int64_t n, int64_t c, int64_t j) {
              return m.output("xt").get(n * 24 + c * 3 + 2 - j);
            }),
            "cache_reversed");
  EXPECT_EQ(cause([](Mistake& m, int64_t n, int64_t c, int64_t j) {
              return m.output("xt").get(n * 24 + (c ^ 1) * 3 + j);
            }),
            "");
}

}  // namespace
}  // namespace seamcheck
