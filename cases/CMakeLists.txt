seamcheck_library(cases
  SOURCES *.cpp ops/*.cpp
  PUBLIC seamcheck::core seamcheck::reference
  PRIVATE OpenMP::OpenMP_CXX)
# A fused multiply-add would make the data depend on the processor.
target_compile_options(seamcheck_cases PRIVATE -ffp-contract=off "$<$<CONFIG:Release>:-O2>")
