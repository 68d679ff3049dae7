seamcheck_library(reference OPTIMIZE
  SOURCES *.cpp drivers/*.cpp limits/*.cpp ops/*.cpp
  PUBLIC seamcheck::core
  PRIVATE Eigen3::Eigen OpenMP::OpenMP_CXX)
# The last bits of a result must depend neither on the number of threads nor on where a tensor
# happens to be aligned, which decides what is left to a loop's scalar remainder.
target_compile_definitions(seamcheck_reference PRIVATE EIGEN_DONT_PARALLELIZE)
target_compile_options(seamcheck_reference PRIVATE -ffp-contract=off -fno-math-errno
                                                   -fno-trapping-math)
