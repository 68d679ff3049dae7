// seamcheck golden regen|verify|diff|export
#pragma once

#include "harness/cli/program.hpp"

namespace seamcheck::golden {

void add_command(CLI::App& app, int& exit_code);

}  // namespace seamcheck::golden
