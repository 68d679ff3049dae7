# The commands that write pages, and their pages in a real browser.
find_package(Python3 COMPONENTS Interpreter)

add_executable(sample_report sample_report.cpp)
target_link_libraries(sample_report PRIVATE seamcheck::report fmt::fmt)
set(programs "SEAMCHECK=$<TARGET_FILE:seamcheck>" "SAMPLE_REPORT=$<TARGET_FILE:sample_report>")

file(GLOB scripts CONFIGURE_DEPENDS check_*.py)
foreach(script IN LISTS scripts)
  get_filename_component(name "${script}" NAME_WE)
  string(REPLACE "check_" "" name "${name}")
  add_test(NAME ${name} COMMAND "${Python3_EXECUTABLE}" "${script}")
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${programs}" SKIP_RETURN_CODE 77 LABELS pages)
  if(NOT Python3_FOUND)
    set_tests_properties(${name} PROPERTIES DISABLED ON)
  endif()
endforeach()
