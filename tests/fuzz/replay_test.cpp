// The fuzzers' seeds, and what they found. A file is refused if its name starts with "bad-".
#include <gtest/gtest.h>

#include <filesystem>
#include <map>

#include "core/files.hpp"
#include "core/problem.hpp"
#include "tests/fuzz/targets.hpp"
#include "tests/refusal.hpp"

namespace seamcheck::fuzz {
namespace {

TEST(FuzzInputs, AreAcceptedOrRefusedAsTheirNamesSay) {
  const std::map<std::string, void (*)(std::string_view)> targets = {{"descriptor", descriptor},
                                                                     {"case_file", case_file},
                                                                     {"lzf", lzf},
                                                                     {"benchmark", benchmark},
                                                                     {"history", history}};
  set_memory_limit(kMemoryLimit);
  std::map<std::string, int> counts;
  for (const auto& target : targets) {
    for (const auto& file : std::filesystem::directory_iterator(INPUTS "/" + target.first)) {
      SCOPED_TRACE(file.path());
      ++counts[target.first];
      std::string refusal;
      EXPECT_NO_THROW(refusal = refusal_of([&] { target.second(read_file(file)); }));
      EXPECT_EQ(refusal != "(accepted)", file.path().filename().string().starts_with("bad-"))
          << refusal;
    }
  }
  EXPECT_EQ(
      counts,
      (std::map<std::string, int>{
          {"descriptor", 19}, {"case_file", 15}, {"lzf", 2}, {"benchmark", 6}, {"history", 1}}));
}

}  // namespace
}  // namespace seamcheck::fuzz
