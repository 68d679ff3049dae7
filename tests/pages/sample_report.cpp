// Prints the page of a made-up run of 50,000 cases, 5,000 of them failing, for check_report.py.
// Its one argument goes into every kind of text that a user or a backend controls.
#include <fmt/core.h>

#include <cmath>

#include "harness/report/report.hpp"

namespace {

using namespace seamcheck;

// Wrong on row 100 of head 1 alone, by a hair, and infinitely wrong on row 200 of head 0.
HeatMap heat_map(const std::string& text) {
  HeatMap map{.tensor = text, .rows = 256, .heads = 4, .columns = 256, .lines = 4};
  map.cells.assign(1024, 1);
  map.cells[256 + 100] = 1.001F;
  map.cells[200] = INFINITY;
  map.cells[60] = NAN;
  map.sequences = {{0, 64, 0}, {64, 256, 1}};
  map.padding = {{57, 64, 0}};
  map.ranks = {{0, 112, 0}, {112, 208, 1}, {208, 256, 0}};
  return map;
}

Verdict verdict_of(int index, const std::string& text) {
  Verdict verdict{.name = fmt::format("case {} {}", index, text),
                  .command = "repeat " + text,
                  .op = index % 10 == 0 ? "attention" : "roll",
                  .format = "thd",
                  .dtype = "bf16",
                  .cp = index < 49990 ? 1 : 2,
                  .ratios = {{text, index == 7 ? 0.75 : 0.25}}};
  if (index % 10 == 0) {
    verdict.status = Status::fail;
    verdict.reason = "reason " + text;
    verdict.findings = {{.tensor = text, .message = "message " + text}};
    verdict.heat_map = heat_map(text);
    verdict.diagnosis = {{"where " + text}, {"moved " + text}, "cause " + text};
    verdict.shrunk = Shrunk{"small " + text, "repeat small", verdict.findings};
  } else if (index <= 3) {
    verdict.status = index == 1   ? Status::error
                     : index == 2 ? Status::unsupported
                                  : Status::refused;
    verdict.reason = text;
    verdict.warnings = {text};
  }
  return verdict;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string text = argc > 1 ? argv[1] : "";
  Report report{.backend = text, .device = text};
  for (int index = 0; index < 50000; ++index) report.verdicts.push_back(verdict_of(index, text));
  fmt::print("{}", render_html(report));
}
