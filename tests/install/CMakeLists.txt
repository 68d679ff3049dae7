add_test(NAME installed_package
         COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/use_package.sh" "${PROJECT_BINARY_DIR}")
get_filename_component(cmake_folder "${CMAKE_COMMAND}" DIRECTORY)
set_tests_properties(installed_package PROPERTIES
  LABELS example
  ENVIRONMENT "CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER};CMAKE_GENERATOR=${CMAKE_GENERATOR}"
  ENVIRONMENT_MODIFICATION "PATH=path_list_prepend:${cmake_folder}")
