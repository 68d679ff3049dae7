# What the Python package loads with ctypes. It needs no Python to build.
file(GLOB sources CONFIGURE_DEPENDS bridge/*.cpp)
add_library(seamcheck_python MODULE ${sources})
target_link_libraries(seamcheck_python PRIVATE seamcheck::files seamcheck::report
                                               nlohmann_json::nlohmann_json)
target_link_options(seamcheck_python PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set_target_properties(seamcheck_python PROPERTIES CXX_VISIBILITY_PRESET hidden)
add_dependencies(seamcheck_python seamcheck_processor)

# The kernels of seamcheck.kernels. Those for CUDA are large, so their backend's module serves both.
set(interface "${PROJECT_SOURCE_DIR}/optimized/c")
add_library(seamcheck_kernels MODULE "${interface}/cpu.cpp")
target_link_libraries(seamcheck_kernels PRIVATE seamcheck_c seamcheck::cpu OpenMP::OpenMP_CXX)
target_link_options(seamcheck_kernels PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set_target_properties(seamcheck_kernels PROPERTIES CXX_VISIBILITY_PRESET hidden)
if(TARGET seamcheck_cuda_backend)
  target_sources(seamcheck_cuda_backend PRIVATE "${interface}/cuda.cpp")
  target_link_libraries(seamcheck_cuda_backend PRIVATE seamcheck_c)
endif()

include(Wheel.cmake)
