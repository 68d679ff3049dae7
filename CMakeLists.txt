cmake_minimum_required(VERSION 3.22)
project(seamcheck VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "Numerical conformance suite for the ops of long-context training")

option(SEAMCHECK_CUDA "Build the CUDA backend if nvcc is found" ON)
option(SEAMCHECK_MPI "Build the MPI and NCCL transports if they are found" ON)
option(SEAMCHECK_TESTS "Build the tests and examples" ON)
option(SEAMCHECK_BENCHMARKS "Build seamcheck_bench" ON)
option(SEAMCHECK_WERROR "Treat compiler warnings as errors" OFF)
set(SEAMCHECK_SANITIZE "" CACHE STRING "Value of -fsanitize for host code; the presets set it")

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Toolchain)
include(Targets)

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(fmt REQUIRED)
find_package(dlpack REQUIRED)
find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(nlohmann_json REQUIRED)
find_package(CLI11 REQUIRED)

foreach(folder core reference optimized cases golden harness/backends harness/faults harness/judge
               harness/report bench/perf harness/cli)
  add_subdirectory(${folder})
endforeach()
if(NOT SEAMCHECK_SANITIZE)  # An ordinary interpreter cannot load an instrumented library.
  add_subdirectory(python)
endif()
if(SEAMCHECK_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(SEAMCHECK_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
include(Install)
