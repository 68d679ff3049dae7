add_test(NAME installed_package
         COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/use_package.sh" "${PROJECT_BINARY_DIR}")
get_filename_component(cmake_folder "${CMAKE_COMMAND}" DIRECTORY)
set_tests_properties(installed_package PROPERTIES
  LABELS example
  ENVIRONMENT "CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER};CMAKE_GENERATOR=${CMAKE_GENERATOR}"
  ENVIRONMENT_MODIFICATION "PATH=path_list_prepend:${cmake_folder}")

# The example plug-in of release 0.1.0, built against the header of that release.
add_library(released_plugin MODULE release-0.1.0/roll.c)
target_include_directories(released_plugin PRIVATE release-0.1.0)
target_link_libraries(released_plugin PRIVATE dlpack::dlpack)
add_test(NAME released_plugin
         COMMAND seamcheck run --backend "$<TARGET_FILE:released_plugin>" --op roll --require
                 "format=thd partition=zigzag sp=1 fill=0 memory=dense cp=1|2|3")
set_tests_properties(released_plugin PROPERTIES LABELS "example;roll")

add_test(NAME choice_of_nvcc COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/choose_nvcc.sh" "${CMAKE_COMMAND}")
set_tests_properties(choice_of_nvcc PROPERTIES LABELS unit)

if(SEAMCHECK_ARCH STREQUAL "x86-64-v3" AND NOT SEAMCHECK_SANITIZE)
  add_test(NAME old_processor COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/old_processor.sh"
                                      "$<TARGET_FILE:seamcheck>" "$<TARGET_FILE:seamcheck_worker>")
  set_tests_properties(old_processor PROPERTIES LABELS unit SKIP_RETURN_CODE 77)
endif()
