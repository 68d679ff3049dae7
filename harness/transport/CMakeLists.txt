seamcheck_library(transport PUBLIC seamcheck::communicators PRIVATE OpenMP::OpenMP_CXX)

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

if(TARGET seamcheck_nccl)
  seamcheck_library(nccl_ranks SOURCES nccl/*.cpp PUBLIC seamcheck::transport PRIVATE seamcheck::nccl)
endif()
