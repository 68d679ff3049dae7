#include <cstdlib>

#include "cases/fill.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "reference/reference.hpp"
#include "tests/fuzz/targets.hpp"

namespace seamcheck::fuzz {
namespace {

// "1x9999999" is valid, but would take seconds to spell out.
void refuse_long_runs(std::string_view input) {
  for (const std::string& part : split(input, "xX")) {
    const double count = std::atof(part.c_str());
    if (count > 1000 && count <= kMaxSequences) throw InvalidInput("too slow to fuzz");
  }
}

Case parse_own(const std::string& line) try {
  return parse_case(line);
} catch (const InvalidInput& error) {
  throw std::logic_error("our own '" + line + "' is refused: " + error.what());
}

}  // namespace

void descriptor(std::string_view input) {
  refuse_long_runs(input);
  if (input.find('|') != std::string_view::npos) {
    static_cast<void>(Pattern(input).matches(parse_case("roll")));
    return;
  }
  const Case c = parse_case(input);
  const std::string line = describe(c);
  require(describe(parse_own(line)) == line, "'" + line + "' reads back as itself");
  require(Pattern(line).matches(c), "'" + line + "' matches its own case");
  const TensorMap inputs = make_inputs(c);
  if (!c.expect_refusal) reference::evaluate(c.problem, inputs);
}

}  // namespace seamcheck::fuzz
