// A killed writer leaves the folder as it was before one of its renames, so each of those moments
// is copied and examined.
#include <fcntl.h>
#include <gmock/gmock.h>

#include <cstdio>
#include <functional>
#include <utility>

#include "golden/goldens.hpp"
#include "tests/golden/scratch.hpp"

namespace {
std::function<void()> before_rename;
}  // namespace

// Takes the place of the C library's in this program.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int rename(const char* from, const char* to) noexcept {
  if (before_rename) before_rename();
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

namespace seamcheck::golden {
namespace {

namespace fs = std::filesystem;
using KilledWriter = InScratchFolder;

TEST_F(KilledWriter, LeavesTheOldSetOrTheNewAndTheNextOneTidiesUp) {
  const std::vector<Case> old_set = {parse_case("roll lens=3"), parse_case("roll lens=4")};
  const std::vector<Case> new_set = {old_set[0], parse_case("roll lens=5"),
                                     parse_case("conv1d lens=2")};
  regenerate_goldens(folder / "set", old_set);
  std::vector<fs::path> moments;
  before_rename = [&] {
    moments.push_back(folder / std::to_string(moments.size()));
    fs::copy(folder / "set", moments.back(), fs::copy_options::recursive);
  };
  regenerate_goldens(folder / "set", new_set);
  before_rename = nullptr;

  std::vector<std::size_t> sizes;
  for (const fs::path& moment : moments) {
    SCOPED_TRACE(moment);
    sizes.push_back(load_goldens(moment).size());
    EXPECT_TRUE(verify_goldens(moment, sizes.back() == 2 ? old_set : new_set).empty());
    regenerate_goldens(moment, new_set);
    EXPECT_TRUE(verify_goldens(moment, new_set).empty());
    EXPECT_EQ(std::distance(fs::directory_iterator(moment), {}), new_set.size() + 1);
  }
  EXPECT_THAT(sizes, testing::IsSupersetOf({2, 3}));
}

}  // namespace
}  // namespace seamcheck::golden
