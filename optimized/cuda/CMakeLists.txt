seamcheck_library(cuda
  SOURCES *.cpp */*.cpp */*.cu
  PUBLIC seamcheck::core CUDA::cudart_static)
set_target_properties(seamcheck_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)

# nvcc's -O level reaches host code alone, which only launches. Device code is always optimised.
set(CMAKE_CUDA_FLAGS_RELEASE "-O1 -DNDEBUG")
target_compile_options(seamcheck_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

# The folders named hopper use instructions that only sm_90a has, and need CUDA 12.5.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.5)
  file(GLOB hopper_sources CONFIGURE_DEPENDS */hopper/*.cu)
  add_library(seamcheck_hopper OBJECT ${hopper_sources})
  set_target_properties(seamcheck_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_compile_options(seamcheck_hopper PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)
  file(GLOB hopper_host_sources CONFIGURE_DEPENDS */hopper/*.cpp)
  target_sources(seamcheck_cuda PRIVATE $<TARGET_OBJECTS:seamcheck_hopper> ${hopper_host_sources})
  set_source_files_properties(kernels.cpp gdn/gdn.cu
                              PROPERTIES COMPILE_DEFINITIONS SEAMCHECK_HOPPER)
endif()
