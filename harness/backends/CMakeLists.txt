seamcheck_library(protocol
  SOURCES protocol/*.cpp
  PUBLIC seamcheck::core
  PRIVATE nlohmann_json::nlohmann_json)
seamcheck_library(backends PUBLIC seamcheck::core PRIVATE seamcheck::protocol)

seamcheck_library(runner
  SOURCES runner/*.cpp
  PUBLIC seamcheck::protocol seamcheck::transport
  PRIVATE seamcheck::parallel seamcheck::cpu OpenMP::OpenMP_CXX)

add_executable(seamcheck_worker worker/main.cpp)
target_link_libraries(seamcheck_worker PRIVATE seamcheck::runner)
add_dependencies(seamcheck_backends seamcheck_worker)

if(TARGET seamcheck_cuda)
  add_library(seamcheck_cuda_backend MODULE cuda/module.cpp)
  target_link_libraries(seamcheck_cuda_backend
                        PRIVATE seamcheck::cuda seamcheck::cuda_device seamcheck::parallel)
  # Its copy of the CUDA runtime stays private, so that a plug-in may bring another.
  target_link_options(seamcheck_cuda_backend PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
  add_dependencies(seamcheck_backends seamcheck_cuda_backend)
endif()
