include_directories("${PROJECT_SOURCE_DIR}")

# seamcheck_library(NAME [OPTIMIZE] [SOURCES globs...] [PUBLIC libraries...] [PRIVATE libraries...])
#
# Adds the static library seamcheck::NAME. SOURCES defaults to the folder's *.cpp.
function(seamcheck_library name)
  cmake_parse_arguments(ARG "OPTIMIZE" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  if(NOT ARG_SOURCES)
    set(ARG_SOURCES *.cpp)
  endif()
  file(GLOB sources CONFIGURE_DEPENDS ${ARG_SOURCES})
  add_library(seamcheck_${name} STATIC ${sources})
  add_library(seamcheck::${name} ALIAS seamcheck_${name})
  set_target_properties(seamcheck_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(seamcheck_${name} INTERFACE cxx_std_20)
  target_link_libraries(seamcheck_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE} fmt::fmt)
  if(ARG_OPTIMIZE AND SEAMCHECK_SANITIZE)
    # Instrumented loops crawl at -O0, and take minutes to compile at -O3.
    target_compile_options(seamcheck_${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O1>")
  elseif(ARG_OPTIMIZE)
    target_compile_options(seamcheck_${name}
                           PRIVATE "$<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-O3>")
  endif()
endfunction()

# seamcheck_test(NAME [SOURCES globs...] [LIBRARIES libraries...] [LABELS labels...])
#
# Adds the GoogleTest program test_NAME, and runs it as one ctest entry.
function(seamcheck_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES;LABELS" ${ARGN})
  if(NOT ARG_SOURCES)
    set(ARG_SOURCES *.cpp)
  endif()
  file(GLOB sources CONFIGURE_DEPENDS ${ARG_SOURCES})
  add_executable(test_${name} ${sources})
  target_compile_options(test_${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O0>")
  target_link_libraries(test_${name} PRIVATE ${ARG_LIBRARIES} fmt::fmt GTest::gmock
                                             GTest::gtest_main)
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES LABELS "unit;${ARG_LABELS}")
endfunction()
