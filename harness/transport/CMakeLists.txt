seamcheck_library(transport PUBLIC seamcheck::communicators)

if(SEAMCHECK_CUDA)
  seamcheck_library(cuda_device
    SOURCES cuda/*.cpp
    PUBLIC seamcheck::transport
    PRIVATE CUDA::cudart_static)
endif()

if(SEAMCHECK_MPI)
  find_package(MPI QUIET COMPONENTS C)
endif()
if(NOT SEAMCHECK_MPI OR NOT MPI_C_FOUND)
  message(STATUS "Building without the MPI and NCCL transports")
  return()
endif()
seamcheck_library(mpi SOURCES mpi/*.cpp PUBLIC seamcheck::transport PRIVATE MPI::MPI_C)
target_compile_definitions(seamcheck_mpi PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)

if(SEAMCHECK_CUDA)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_ROOT
            PATH_SUFFIXES include)
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS "${CUDAToolkit_LIBRARY_DIR}" ENV NCCL_ROOT
               PATH_SUFFIXES lib)
  if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
    seamcheck_library(nccl SOURCES nccl/*.cpp PUBLIC seamcheck::transport PRIVATE "${NCCL_LIBRARY}")
    target_include_directories(seamcheck_nccl SYSTEM
                               PRIVATE "${NCCL_INCLUDE_DIR}" ${CUDAToolkit_INCLUDE_DIRS})
  else()
    message(STATUS "No NCCL found (NCCL_ROOT can name it): building without that transport")
  endif()
endif()
