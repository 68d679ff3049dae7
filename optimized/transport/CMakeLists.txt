seamcheck_library(communicators SOURCES peers.cpp subgroup.cpp PUBLIC seamcheck::core)

if(SEAMCHECK_CUDA)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_ROOT
            PATH_SUFFIXES include)
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS "${CUDAToolkit_LIBRARY_DIR}" ENV NCCL_ROOT
               PATH_SUFFIXES lib)
  if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
    seamcheck_library(nccl SOURCES nccl.cpp
                      PUBLIC seamcheck::core "${NCCL_LIBRARY}" CUDA::cudart_static)
    target_include_directories(seamcheck_nccl SYSTEM PUBLIC "$<BUILD_INTERFACE:${NCCL_INCLUDE_DIR}>")
  else()
    message(STATUS "No NCCL found (NCCL_ROOT can name it): building without it")
  endif()
endif()
