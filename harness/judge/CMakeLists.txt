seamcheck_library(judge
  SOURCES *.cpp hypotheses/*.cpp
  PUBLIC seamcheck::core seamcheck::cases seamcheck::reference
  PRIVATE seamcheck::files OpenMP::OpenMP_CXX)
# Every element that is judged passes through these.
set_source_files_properties(measure.cpp staging.cpp PROPERTIES
                            COMPILE_OPTIONS "$<$<CONFIG:Release>:-O3>")
