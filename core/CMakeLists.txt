seamcheck_library(core
  SOURCES *.cpp ops/*.cpp
  PUBLIC dlpack::dlpack Threads::Threads
  PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(version.cpp PROPERTIES
                            COMPILE_DEFINITIONS SEAMCHECK_VERSION="${PROJECT_VERSION}")
