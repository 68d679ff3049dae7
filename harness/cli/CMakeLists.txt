seamcheck_library(cli
  PUBLIC seamcheck::backends
  PRIVATE seamcheck::files seamcheck::report seamcheck::perf seamcheck::faults CLI11::CLI11
          nlohmann_json::nlohmann_json)
# Nothing here is hot, and CLI11 is slow to optimise.
target_compile_options(seamcheck_cli PRIVATE -O0)
