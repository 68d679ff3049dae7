seamcheck_library(reference OPTIMIZE
  PUBLIC seamcheck::core
  PRIVATE Eigen3::Eigen OpenMP::OpenMP_CXX)
