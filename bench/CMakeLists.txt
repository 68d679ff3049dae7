find_package(benchmark REQUIRED)

set(commit_source "${CMAKE_CURRENT_BINARY_DIR}/commit.cpp")
add_custom_target(seamcheck_bench_commit
  COMMAND "${CMAKE_COMMAND}" "-DSOURCE=${PROJECT_SOURCE_DIR}" "-DOUTPUT=${commit_source}"
          -P "${CMAKE_CURRENT_SOURCE_DIR}/commit.cmake"
  BYPRODUCTS "${commit_source}"
  VERBATIM)

seamcheck_library(benchmarks
  SOURCES suite.cpp work.cpp cpu_platform.cpp device_case.cpp export.cpp session.cpp
  PUBLIC seamcheck::cases seamcheck::judge seamcheck::parallel seamcheck::transport
  PRIVATE seamcheck::cpu seamcheck::reference OpenMP::OpenMP_CXX)
# The arithmetic ceiling needs its loop unrolled and fused.
set_source_files_properties(cpu_platform.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast")

if(TARGET seamcheck_cuda)
  target_sources(seamcheck_benchmarks PRIVATE cuda/platform.cpp)
  target_link_libraries(seamcheck_benchmarks PRIVATE seamcheck::cuda seamcheck::cuda_device)
  if(TARGET CUDA::cublas)
    target_link_libraries(seamcheck_benchmarks PRIVATE CUDA::cublas)
    target_compile_definitions(seamcheck_benchmarks PRIVATE SEAMCHECK_BENCH_CUBLAS)
  endif()
else()
  target_sources(seamcheck_benchmarks PRIVATE cuda/absent.cpp)
endif()

add_executable(seamcheck_bench main.cpp "${commit_source}")
add_dependencies(seamcheck_bench seamcheck_bench_commit)
target_link_libraries(seamcheck_bench PRIVATE seamcheck::benchmarks seamcheck::backends
                                              benchmark::benchmark CLI11::CLI11 fmt::fmt)

add_executable(seamcheck_ring_balance ring_balance.cpp)
target_link_libraries(seamcheck_ring_balance
                      PRIVATE seamcheck::benchmarks seamcheck::perf CLI11::CLI11 fmt::fmt)
# What they time is in the libraries, and CLI11 is slow to optimise.
set_source_files_properties(main.cpp ring_balance.cpp PROPERTIES COMPILE_OPTIONS -O0)
