seamcheck_test(perf LIBRARIES seamcheck::perf seamcheck::core)
target_compile_definitions(test_perf PRIVATE PERF_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
