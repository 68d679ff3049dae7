#include "core/features.hpp"

#include <gmock/gmock.h>

#include <csignal>

#include "core/crash_note.hpp"
#include "core/plugin_bridge.hpp"
#include "tests/refusal.hpp"

namespace seamcheck {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Problem attention() { return {.op = "attention", .layout = {.lengths = {4}, .padded = {4}}}; }

// Its self is the list of the parameters that it was shown.
SeamcheckBackend recording_table(uint32_t version, const char* const* features,
                                 std::vector<std::string>& shown) {
  const auto record = [](void* self, const SeamcheckRequest* request, SeamcheckMessage*) {
    for (std::size_t i = 0; i < request->parameter_count; ++i) {
      static_cast<std::vector<std::string>*>(self)->emplace_back(request->parameters[i].name);
    }
    return SEAMCHECK_OK;
  };
  return {version, 0, "recorder", &shown, record, nullptr, record, features};
}

TEST(Features, OnlyOptionsAwayFromTheirDefaultsAreNeeded) {
  const Features plain = {"attention", "format=thd", "dtype=bf16"};
  Problem problem = attention();
  problem.set("window_left", "-1");
  problem.set("d", "128");
  problem.set("align", "top_left");  // It means nothing while keys have the queries' lengths.
  EXPECT_EQ(missing_feature(problem, plain), std::nullopt);
  problem.set("causal", "1");
  EXPECT_EQ(missing_feature(problem, plain), "attention.causal");
  problem.layout.padded = {6};
  EXPECT_EQ(missing_feature(problem, plain), "padding");
}

TEST(Features, ThoseOfTheFirstReleaseStillExistAndNeverGrow) {
  EXPECT_NO_THROW(validate(first_features()));
  EXPECT_EQ(first_features().size(), 59);
}

TEST(Features, ATableOfVersion1IsNotReadPastItsEnd) {
  std::vector<std::string> shown;
  const SeamcheckBackend table = recording_table(1, reinterpret_cast<const char* const*>(8), shown);
  EXPECT_EQ(import_backend(&table)->features(), first_features());
}

TEST(Features, APlugInIsNotShownAnOptionThatItDoesNotKnow) {
  const char* const features[] = {"attention", "attention.causal", nullptr};
  std::vector<std::string> shown;
  const SeamcheckBackend table = recording_table(SEAMCHECK_ABI_VERSION, features, shown);
  import_backend(&table)->check_support({.problem = attention()});
  EXPECT_THAT(shown, ElementsAre("hq", "hkv", "d", "dv", "causal"));
}

TEST(Features, AMisspeltOneIsNamed) {
  EXPECT_THAT(refusal_of([] { validate(Features{"attention.casual"}); }),
              HasSubstr("Did you mean 'attention.causal'"));
}

TEST(CrashNoteDeathTest, ACrashOfTheJudgeNamesItsCase) {
  const auto crash = [] {
    { const CrashNote earlier("roll"); }
    const CrashNote note("gdn lens=7");
    std::raise(SIGSEGV);
  };
  EXPECT_EXIT(crash(), testing::KilledBySignal(SIGSEGV), "^[^\n]*It was on: gdn lens=7\n$");
}

}  // namespace
}  // namespace seamcheck
