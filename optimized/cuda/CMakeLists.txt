seamcheck_library(cuda
  SOURCES *.cpp */*.cpp */*.cu
  PUBLIC seamcheck::core CUDA::cudart_static)
set_target_properties(seamcheck_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)

# nvcc's -O level reaches host code alone, which only launches. Device code is always optimised.
set(CMAKE_CUDA_FLAGS_RELEASE "-O1 -DNDEBUG")
target_compile_options(seamcheck_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
