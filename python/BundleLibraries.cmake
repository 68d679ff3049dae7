# Runs at install time. Copies in the libraries that a bare system lacks, each under a name of our
# own, so that h5py's HDF5, PyTorch's OpenMP and Python's OpenSSL are never mistaken for ours.
cmake_policy(VERSION 3.22)
find_program(patchelf patchelf REQUIRED)
set(root "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/seamcheck/_native")
file(GLOB programs "${root}/bin/*")
file(GLOB modules "${root}/lib/libseamcheck_*.so")
file(GET_RUNTIME_DEPENDENCIES
  EXECUTABLES ${programs}
  MODULES ${modules}
  RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|resolv|util|gcc_s|stdc\\+\\+|z|cuda)\\.so")

set(renames "")
set(copies "")
foreach(library IN LISTS libraries)
  get_filename_component(name "${library}" NAME)
  string(REGEX REPLACE "\\.so" "-seamcheck.so" own_name "${name}")
  file(REAL_PATH "${library}" source)
  file(COPY_FILE "${source}" "${root}/lib/${own_name}")
  file(CHMOD "${root}/lib/${own_name}" PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
  execute_process(COMMAND "${patchelf}" --set-soname "${own_name}" "${root}/lib/${own_name}"
                  COMMAND_ERROR_IS_FATAL ANY)
  list(APPEND renames --replace-needed "${name}" "${own_name}")
  list(APPEND copies "${root}/lib/${own_name}")
endforeach()

foreach(binary IN LISTS programs modules copies)
  execute_process(COMMAND "${patchelf}" ${renames} "${binary}" COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND "${patchelf}" --force-rpath --set-rpath "$ORIGIN/../lib" "${binary}"
                  COMMAND_ERROR_IS_FATAL ANY)
endforeach()
