# Runs at install time, for the wheel and the tarball, with `root` set to the folder that holds bin/.
# Copies the libraries that a bare system lacks to lib/seamcheck, each under a name of our own, so
# that h5py's HDF5, PyTorch's OpenMP and Python's OpenSSL are never mistaken for ours.
cmake_policy(VERSION 3.22)
find_program(patchelf patchelf REQUIRED)
set(root "$ENV{DESTDIR}${root}")
file(GLOB programs "${root}/bin/seamcheck" "${root}/*/seamcheck_worker" "${root}/libexec/test_*")
file(GLOB modules "${root}/lib/libseamcheck_*.so" "${root}/lib/libunruly_plugin.so")
# The host supplies the C and C++ runtimes, the NVIDIA driver, and its own MPI and NCCL.
file(GET_RUNTIME_DEPENDENCIES
  EXECUTABLES ${programs}
  MODULES ${modules}
  RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|resolv|util|gcc_s|stdc\\+\\+|z)\\.so"
                      "^lib(cuda|nccl|mpi[a-z_]*)\\.so" "-seamcheck\\.so")

set(renames "")
set(copies "")
file(MAKE_DIRECTORY "${root}/lib/seamcheck")
foreach(library IN LISTS libraries)
  get_filename_component(name "${library}" NAME)
  string(REGEX REPLACE "\\.so" "-seamcheck.so" own_name "${name}")
  set(copy "${root}/lib/seamcheck/${own_name}")
  file(REAL_PATH "${library}" source)
  file(COPY_FILE "${source}" "${copy}")
  file(CHMOD "${copy}" PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
  execute_process(COMMAND "${patchelf}" --set-soname "${own_name}" "${copy}"
                  COMMAND_ERROR_IS_FATAL ANY)
  list(APPEND renames --replace-needed "${name}" "${own_name}")
  list(APPEND copies "${copy}")
endforeach()

foreach(binary IN LISTS programs modules copies)
  set(folder "$ORIGIN/../lib/seamcheck")
  if(binary IN_LIST copies)
    set(folder "$ORIGIN")
  endif()
  execute_process(COMMAND "${patchelf}" ${renames} "${binary}" COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND "${patchelf}" --force-rpath --set-rpath "${folder}" "${binary}"
                  COMMAND_ERROR_IS_FATAL ANY)
endforeach()
