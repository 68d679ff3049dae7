set(op_list "${PROJECT_SOURCE_DIR}/core/ops/list.def")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${op_list}")
file(STRINGS "${op_list}" ops REGEX "^SEAMCHECK_OP")
list(TRANSFORM ops REPLACE "SEAMCHECK_OP\\((.*)\\)" "\\1")

add_executable(test_conformance conformance_test.cpp)
target_compile_options(test_conformance PRIVATE -O0)
list(JOIN ops " " op_words)
target_compile_definitions(test_conformance PRIVATE OPS_IN_CTEST="${op_words}")
target_link_libraries(test_conformance PRIVATE seamcheck::backends seamcheck::golden
                                               seamcheck::report GTest::gtest_main)
add_dependencies(test_conformance seamcheck)

function(add_conformance_test name filter)
  add_test(NAME ${name} COMMAND test_conformance --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES
    LABELS "${ARGN}"
    SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]"
    FAIL_REGULAR_EXPRESSION "Running 0 tests")
endfunction()

add_conformance_test(conformance.complete Ctest.* unit)
foreach(backend cpu cuda cuda_portable)
  add_conformance_test(goldens.${backend} */Goldens.*/${backend} goldens ${backend})
  foreach(op IN LISTS ops)
    foreach(format bshd sbhd thd)
      add_conformance_test(${backend}.${op}.${format} */Matrix.*/${backend}_${op}_${format}
                           conformance ${backend} ${op} ${format})
    endforeach()
  endforeach()
endforeach()
