find_package(Python3 COMPONENTS Interpreter)
if(Python3_FOUND)
  add_test(NAME includes
           COMMAND Python3::Interpreter -B "${CMAKE_CURRENT_SOURCE_DIR}/includes_test.py")
  set_tests_properties(includes PROPERTIES LABELS unit)
endif()
