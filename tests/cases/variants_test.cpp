// A kernel is compiled for each head size, mask and dtype, so pairs of them are not enough.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "cases/matrix.hpp"

namespace seamcheck {
namespace {

TEST(Matrix, EveryKernelVariantTakesGradientsOverSeveralTiles) {
  for (const auto& [op, size, option, count] : {std::tuple{"attention", "d", "causal", 68U},
                                                {"gdn", "k", "l2norm", 47U},
                                                {"conv1d", "w", "activation", 25U}}) {
    using Variant = std::tuple<int64_t, std::string, DType>;
    std::set<Variant> all;
    std::set<Variant> tiled;
    for (const Case& c : generate_matrix(op, Tier::standard)) {
      const Problem& problem = c.problem;
      if (c.expect_refusal || problem.dtype == DType::fp32) continue;
      const Variant variant{problem.integer(size), problem.word(option), problem.dtype};
      all.insert(variant);
      if (problem.gradients && std::ranges::max(problem.layout.lengths) > 192)
        tiled.insert(variant);
    }
    EXPECT_EQ(all.size(), count) << op;
    EXPECT_EQ(tiled, all) << op;
  }
}

}  // namespace
}  // namespace seamcheck
