// The matrix as GoogleTest tests: one for each op and format, such as Mine.roll_thd.
//
//   int main(int argc, char** argv) {
//     seamcheck::add_conformance_tests({.name = "Mine", .make = make_my_backend});
//     testing::InitGoogleTest(&argc, argv);
//     return RUN_ALL_TESTS();
//   }
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "cases/matrix.hpp"
#include "core/backend.hpp"
#include "harness/backends/backends.hpp"
#include "harness/judge/judge.hpp"

namespace seamcheck {

struct ConformanceSuite {
  std::string name;  // Of the test suite; unique in the program.
  // The backend is what `make` returns or, without it, what `backend` names.
  std::function<std::unique_ptr<Backend>()> make;
  BackendOptions backend;
  Selection selection;
  RunOptions run;   // Set `required` so that cases which the backend declines cannot go unnoticed.
  bool fit = true;  // Replaces each case that the backend declines by a near one that it supports.
};

// A test fails with the judge's report, and is skipped if the backend supports none of its cases.
// The report's command repeats a case: the program takes --case DESCRIPTOR as `seamcheck run` does.
//
// Call it at the start of main(). So that a crash costs one case, `make` runs in a copy of this
// program that is started without arguments, and in that copy this call does not return.
void add_conformance_tests(ConformanceSuite suite);

}  // namespace seamcheck
