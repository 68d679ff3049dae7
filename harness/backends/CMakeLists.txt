# All that a plug-in needs: core/plugin.h.
add_library(seamcheck_plugin INTERFACE)
add_library(seamcheck::plugin ALIAS seamcheck_plugin)
set_target_properties(seamcheck_plugin PROPERTIES EXPORT_NAME plugin)
target_link_libraries(seamcheck_plugin INTERFACE dlpack::dlpack)
target_include_directories(seamcheck_plugin INTERFACE "$<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>")
add_dependencies(seamcheck_plugin seamcheck_headers)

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

# A module that is loaded on demand. Its static libraries stay private to it, the CUDA runtime
# among them, so that a plug-in may bring other versions.
function(seamcheck_module name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_library(seamcheck_${name} MODULE ${ARG_SOURCES})
  target_link_libraries(seamcheck_${name} PRIVATE ${ARG_LIBRARIES} fmt::fmt)
  target_link_options(seamcheck_${name} PRIVATE LINKER:--exclude-libs,ALL)
  add_dependencies(seamcheck_backends seamcheck_${name})
endfunction()

if(TARGET seamcheck_cuda)
  seamcheck_module(cuda_backend
    SOURCES cuda/module.cpp
    LIBRARIES seamcheck::cuda seamcheck::cuda_device seamcheck::parallel)
endif()
if(TARGET seamcheck_mpi)
  seamcheck_module(mpi_transport
    SOURCES processes/mpi_module.cpp processes/process_group.cpp
    LIBRARIES seamcheck::runner seamcheck::mpi)
endif()
if(TARGET seamcheck_nccl_ranks)
  seamcheck_module(nccl_transport SOURCES processes/nccl_module.cpp LIBRARIES seamcheck::nccl_ranks)
endif()
