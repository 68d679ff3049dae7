seamcheck_library(core
  SOURCES *.cpp ops/*.cpp
  PUBLIC dlpack::dlpack Threads::Threads
  PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(version.cpp PROPERTIES
                            COMPILE_DEFINITIONS SEAMCHECK_VERSION="${PROJECT_VERSION}")
# Every element that is judged passes through these conversions.
set_source_files_properties(dtype.cpp PROPERTIES COMPILE_OPTIONS "$<$<CONFIG:Release>:-O3>")
