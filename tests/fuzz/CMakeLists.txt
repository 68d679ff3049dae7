# Each target is a function of one input. Every build replays inputs/; the preset `fuzz` also links
# each target with libFuzzer.
seamcheck_library(fuzz_targets SOURCES targets/*.cpp PRIVATE seamcheck::files seamcheck::perf)
target_compile_options(seamcheck_fuzz_targets PRIVATE -O0)

seamcheck_test(fuzz_inputs SOURCES replay_test.cpp LIBRARIES seamcheck::fuzz_targets seamcheck::core)
target_compile_definitions(test_fuzz_inputs PRIVATE INPUTS="${CMAKE_CURRENT_SOURCE_DIR}/inputs")

if(NOT SEAMCHECK_SANITIZE MATCHES fuzzer)
  return()
endif()
add_custom_target(fuzzers)
file(GLOB names RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/inputs" CONFIGURE_DEPENDS inputs/*)
foreach(name IN LISTS names)
  add_executable(fuzz_${name} fuzzer.cpp)
  target_compile_definitions(fuzz_${name} PRIVATE TARGET=${name})
  target_link_libraries(fuzz_${name} PRIVATE seamcheck::fuzz_targets seamcheck::core)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers fuzz_${name})
endforeach()
