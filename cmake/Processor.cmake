# Everything that links seamcheck::core first checks that the processor has the instructions which
# SEAMCHECK_ARCH lets the compiler use. The check is in C, which is compiled without -march.
set(needed "")
if(SEAMCHECK_ARCH AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  execute_process(COMMAND "${CMAKE_C_COMPILER}" -march=${SEAMCHECK_ARCH} -dM -E -x c /dev/null
                  OUTPUT_VARIABLE macros COMMAND_ERROR_IS_FATAL ANY)
  set(features sse3 ssse3 sse4.1 sse4.2 sse4a popcnt avx avx2 fma bmi bmi2 gfni avx512f avx512vl
               avx512bw avx512dq avx512cd avx512vbmi avx512vbmi2 avx512vnni avx512bf16)
  set(gcc_features f16c lzcnt movbe)
  foreach(feature IN LISTS features gcc_features)
    string(REPLACE . _ macro ${feature})
    string(TOUPPER ${macro} macro)
    if(NOT macros MATCHES "#define __${macro}__ ")
      continue()
    elseif(feature IN_LIST gcc_features)
      string(APPEND needed "NEED_IF_KNOWN(\"${feature}\")")
    else()
      string(APPEND needed "NEED(\"${feature}\")")
    endif()
  endforeach()
endif()
set(definitions "SEAMCHECK_ARCH=\"${SEAMCHECK_ARCH}\"" "SEAMCHECK_NEEDED=${needed}")

add_library(seamcheck_processor_check OBJECT core/processor.c)
target_compile_definitions(seamcheck_processor_check PRIVATE ${definitions} SEAMCHECK_CHECK_ON_LOAD)
target_sources(seamcheck_core PRIVATE $<TARGET_OBJECTS:seamcheck_processor_check>)
target_link_options(seamcheck_core INTERFACE LINKER:--undefined=seamcheck_processor_error)

# Python asks this before it loads anything else of ours, and so can raise an exception.
add_library(seamcheck_processor MODULE core/processor.c)
target_compile_definitions(seamcheck_processor PRIVATE ${definitions})
