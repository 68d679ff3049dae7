// The command line of the `seamcheck` program.
#pragma once

#include <vector>

namespace CLI {
class App;
}

namespace seamcheck::cli {

// Adds a command, which sets `exit_code` when it has run.
using AddCommand = void (*)(CLI::App& app, int& exit_code);

// Runs one of the harness's commands, or one of `more`, and returns the exit code.
int run_program(int argc, char** argv, const std::vector<AddCommand>& more);

// For every command that can be refused for its memory.
void add_memory_flag(CLI::App& command);

}  // namespace seamcheck::cli
