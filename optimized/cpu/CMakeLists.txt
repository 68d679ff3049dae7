seamcheck_library(cpu OPTIMIZE PUBLIC seamcheck::core PRIVATE OpenMP::OpenMP_CXX)
target_compile_options(seamcheck_cpu PRIVATE -ffp-contract=fast -fno-math-errno)
