// GoogleTest runs the matrix on a short convolution written here, and on Seamcheck's own kernels.
#include <gtest/gtest.h>
#include <seamcheck/core/error.hpp>
#include <seamcheck/harness/gtest/conformance.hpp>
#include <seamcheck/optimized/parallel/backend.hpp>
#include <seamcheck/reference/reference.hpp>

#include <algorithm>
#include <cmath>

namespace {

using namespace seamcheck;

class MyConv1d final : public Backend {
 public:
  std::string name() const override { return "my_conv1d"; }
  uint32_t flags() const override { return 0; }
  std::size_t workspace_bytes(const Call& /*call*/) const override { return 0; }

  void check_support(const Call& call) const override {
    const Problem& problem = call.problem;
    if (problem.op != "conv1d" || problem.layout.format != Format::thd ||
        problem.sharding.ranks() != 1) {
      throw Unsupported("only conv1d in thd, on one rank");
    }
    validate(problem);
  }

  void run(Call& call) const override {
    const Layout& layout = call.problem.layout;
    int64_t start = 0;
    for (int64_t sequence = 0; sequence < layout.sequences(); ++sequence) {
      for (int64_t position = 0; position < layout.lengths[sequence]; ++position) {
        convolve_row(call, start + position, position);
      }
      start += layout.padded[sequence];
    }
    call.skipped = {"dx", "dweight", "dbias"};
  }

 private:
  static void convolve_row(const Call& call, int64_t row, int64_t position) {
    const auto element = [&](const char* name, int64_t index) {
      const TensorRef& tensor = call.tensors.at(name);
      return static_cast<std::byte*>(tensor.data) + index * size_of(tensor.dtype);
    };
    const auto read = [&](const char* name, int64_t index) {
      return load(call.tensors.at(name).dtype, element(name, index));
    };
    const int64_t channels = call.problem.integer("c");
    const int64_t width = call.problem.integer("w");
    const bool silu = call.problem.word("activation") == "silu";
    for (int64_t channel = 0; channel < channels; ++channel) {
      double sum = call.tensors.contains("bias") ? read("bias", channel) : 0;
      for (int64_t back = 0; back < std::min(width, position + 1); ++back) {
        sum += read("weight", channel * width + width - 1 - back) *
               read("x", (row - back) * channels + channel);
      }
      if (silu) sum /= 1 + std::exp(-sum);
      store(call.problem.dtype, element("y", row * channels + channel), sum);
    }
  }
};

// The reference can also be called by itself.
TEST(Reference, RollStopsAtTheEndOfEachSequence) {
  const Problem problem{
      .op = "roll", .dtype = DType::int64, .layout = {.lengths = {2, 3}, .padded = {2, 3}}};
  const TensorMap inputs{{"x", Tensor(DType::int64, {5, 1}, {1, 2, 3, 4, 5})}};
  EXPECT_EQ(reference::evaluate(problem, inputs).at("y").value.values(),
            (std::vector<double>{2, 0, 4, 5, 0}));
}

}  // namespace

int main(int argc, char** argv) {
  add_conformance_tests({.name = "Mine",
                         .make = [] { return std::make_unique<MyConv1d>(); },
                         .selection = {.ops = {"conv1d"}, .where = "cp=1 sp=1"},
                         .run = {.required = "format=thd memory=dense"}});
  add_conformance_tests(
      {.name = "Library",
       .make = [] { return optimized::make_backend("library", optimized::cpu_kernels()); },
       .selection = {.ops = {"roll"}, .tier = Tier::smoke}});
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
