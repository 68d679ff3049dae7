seamcheck_test(cpu LIBRARIES seamcheck::cpu OpenMP::OpenMP_CXX LABELS cpu)

# The kernels choose their instructions when they are compiled, so a build runs only one level of
# them. This compiles and tests the others too, and reports a level that the host lacks as skipped.
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64" OR NOT EXISTS /proc/cpuinfo)
  return()
endif()
get_target_property(kernels seamcheck_cpu SOURCES)
get_target_property(libraries seamcheck_cpu LINK_LIBRARIES)
get_target_property(options seamcheck_cpu COMPILE_OPTIONS)

function(test_cpu_level level processor_flag)
  if(level STREQUAL SEAMCHECK_ARCH)
    return()
  endif()
  file(STRINGS /proc/cpuinfo has_flag REGEX "^flags.* ${processor_flag}( |$)" LIMIT_COUNT 1)
  if(NOT has_flag)
    add_test(NAME cpu_${level}
             COMMAND "${CMAKE_COMMAND}" -E echo "Not run: this processor lacks ${processor_flag}")
    set_tests_properties(cpu_${level} PROPERTIES LABELS "unit;cpu" SKIP_REGULAR_EXPRESSION "Not run")
    return()
  endif()
  add_library(kernels_${level} OBJECT ${kernels})
  target_link_libraries(kernels_${level} PUBLIC ${libraries})
  target_compile_options(kernels_${level} PRIVATE ${options} PUBLIC -march=${level})
  seamcheck_test(cpu_${level} LIBRARIES kernels_${level} LABELS cpu)
  # Linters need each source once.
  set_target_properties(kernels_${level} test_cpu_${level} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()

test_cpu_level(x86-64 sse2)
test_cpu_level(x86-64-v3 avx2)
