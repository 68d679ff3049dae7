seamcheck_library(golden
  SOURCES cases.cpp difference.cpp folder.cpp load.cpp maintain.cpp manifest.cpp
  PUBLIC seamcheck::files)
set_source_files_properties(folder.cpp PROPERTIES COMPILE_DEFINITIONS
                            SEAMCHECK_GOLDEN_SOURCE="${CMAKE_CURRENT_SOURCE_DIR}/data")
