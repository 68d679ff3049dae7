#include "golden/command.hpp"
#include "harness/cli/program.hpp"

int main(int argc, char** argv) {
  return seamcheck::cli::run_program(argc, argv, {seamcheck::golden::add_command});
}
