seamcheck_library(transport PUBLIC seamcheck::core)

if(SEAMCHECK_CUDA)
  seamcheck_library(cuda_device
    SOURCES cuda/*.cpp
    PUBLIC seamcheck::transport
    PRIVATE CUDA::cudart_static)
endif()
