// Files that stand for those of users. Every release must read them, so they are never regenerated.
#include <gmock/gmock.h>

#include "golden/goldens.hpp"
#include "harness/files/case_file.hpp"
#include "reference/placement.hpp"

namespace seamcheck::golden {

using namespace files;

namespace {

using testing::ElementsAre;

// Written with h5py.
TEST(FrozenFile, Format1IsRead) {
  const CaseFile file = read_dump({.files = {TEST_FOLDER "/format-1.h5"}});
  const Problem& problem = file.observation.problem;
  EXPECT_EQ(problem.op, "roll");
  EXPECT_EQ(problem.sharding, (Sharding{.cp = 2}));
  EXPECT_THAT(problem.layout.lengths, ElementsAre(7, 11));
  EXPECT_THAT(problem.layout.padded, ElementsAre(8, 12));
  EXPECT_EQ(problem.word("padding"), "shift");
  EXPECT_THAT(file.observation.outputs.at("y")[0].values(),
              ElementsAre(2, 3, 4, 5, 6, 7, -1, 0, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, -2, 0));
  EXPECT_THAT(file.observation.outputs.at("sum")[0].values(), ElementsAre(50, 109));
}

TEST(FrozenGoldens, LoadAndStillMeanTheSame) {
  const std::vector<Golden> goldens = load_goldens(TEST_FOLDER "/release-0.1.0");
  ASSERT_EQ(goldens.size(), 9);
  for (const Golden& golden : goldens) {
    SCOPED_TRACE(golden.file);
    // By the file's own attributes, as `check` reads an exported case, and not by its descriptor.
    const Observation call = read_call(read_archive(golden.file)).observation;
    EXPECT_EQ(call.problem.layout, golden.c.problem.layout);
    EXPECT_EQ(call.problem.sharding, golden.c.problem.sharding);
    const reference::Results today =
        reference::evaluate(call.problem, reference::pack(call.problem, call.inputs));
    ASSERT_EQ(golden.results.size(), today.size());
    for (const auto& [name, stored] : golden.results) {
      EXPECT_THAT(today.at(name).value.values(),
                  testing::Pointwise(testing::DoubleNear(1e-9), stored.value.values()))
          << name;
    }
  }
}

}  // namespace
}  // namespace seamcheck::golden
