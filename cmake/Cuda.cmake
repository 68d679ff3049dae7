# Enables CUDA if there is an nvcc that can compile our kernels. Otherwise it says why not, and
# turns SEAMCHECK_CUDA off.
if(NOT SEAMCHECK_CUDA)
  return()
endif()

macro(go_on_without_cuda reason)
  message(STATUS "Building without the CUDA backend: ${reason}")
  set(SEAMCHECK_CUDA OFF)
endmacro()

# Until nvcc has proved usable it stays out of the cache, so that a newer one is found later.
if(CMAKE_CUDA_COMPILER)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
elseif(DEFINED ENV{CUDACXX})
  get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS nvcc_flags)
else()
  find_program(nvcc nvcc PATHS /usr/local/cuda/bin NO_CACHE)
endif()
execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE nvcc_says ERROR_QUIET)
if(NOT nvcc_says MATCHES "release ([0-9]+\\.[0-9]+)")
  go_on_without_cuda("no nvcc was found (CUDACXX can name it)")
  return()
endif()
set(nvcc_version ${CMAKE_MATCH_1})
if(nvcc_version VERSION_LESS 12.0)
  go_on_without_cuda("${nvcc} is CUDA ${nvcc_version}, and the kernels need 12.0 or later \
(CUDACXX can name another nvcc)")
  return()
endif()

# An nvcc also fails with a host compiler that is newer than it knows.
if(NOT CMAKE_CUDA_COMPILER)
  set(host_compiler "${CMAKE_CUDA_HOST_COMPILER}")
  if(DEFINED ENV{CUDAHOSTCXX})
    set(host_compiler "$ENV{CUDAHOSTCXX}")
  endif()
  list(TRANSFORM host_compiler PREPEND -ccbin=)
  separate_arguments(nvcc_flags UNIX_COMMAND "${nvcc_flags} $ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
  execute_process(COMMAND "${nvcc}" ${host_compiler} ${nvcc_flags} -x cu -E /dev/null
                  RESULT_VARIABLE nvcc_failed ERROR_VARIABLE nvcc_says OUTPUT_QUIET)
  if(nvcc_failed)
    go_on_without_cuda("${nvcc} does not work (CUDAHOSTCXX can name another host compiler):
${nvcc_says}")
    return()
  endif()
  if(NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "CUDA compiler" FORCE)
  endif()
endif()

# sm_80 code also runs on sm_86 and sm_89. A card with no code of its own compiles the sm_90 PTX
# when it loads it.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  if(SEAMCHECK_ALL_CARDS AND nvcc_version VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()
message(STATUS "CUDA ${nvcc_version}, for the architectures ${CMAKE_CUDA_ARCHITECTURES}")
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 17)
find_package(CUDAToolkit REQUIRED)
