# `cmake --install` gives the programs, their modules, the goldens and find_package(seamcheck).
# `cpack` adds the shared libraries that a bare GPU host lacks.
if(SKBUILD OR NOT TARGET seamcheck)
  return()  # The wheel has its own rules.
endif()
include(CMakePackageConfigHelpers)

find_package(GTest QUIET)
if(TARGET GTest::gtest)
  add_subdirectory(harness/gtest)
endif()

# Programs and modules. They find each other through bin, libexec and lib, so those names are fixed.
set(runnables seamcheck seamcheck_worker)
foreach(name faults cuda_backend mpi_transport nccl_transport)
  if(TARGET seamcheck_${name})
    list(APPEND runnables seamcheck_${name})
  endif()
endforeach()
foreach(target IN LISTS runnables)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/seamcheck"
                                             INSTALL_RPATH_USE_LINK_PATH ON)
  set(programs bin)
  if(target STREQUAL "seamcheck_worker")
    set(programs libexec)
  endif()
  install(TARGETS ${target} RUNTIME_DEPENDENCY_SET carried
          RUNTIME DESTINATION ${programs} COMPONENT runtime
          LIBRARY DESTINATION lib COMPONENT runtime)
endforeach()
# Unlike a RUNPATH, an RPATH also serves the libraries that HDF5 needs in its turn.
target_link_options(seamcheck PRIVATE LINKER:--disable-new-dtags)
install(DIRECTORY golden/data/ DESTINATION share/seamcheck/golden COMPONENT runtime)
install(DIRECTORY docs examples DESTINATION share/seamcheck COMPONENT runtime
        PATTERN __pycache__ EXCLUDE)
install(FILES LICENSE DESTINATION share/seamcheck COMPONENT runtime)

# The public libraries, and whichever others of ours they link.
set(pending plugin reference cpu parallel transport cuda cuda_device backends report gtest)
set(libraries "")
while(pending)
  list(POP_FRONT pending name)
  if(NOT TARGET seamcheck_${name} OR seamcheck_${name} IN_LIST libraries)
    continue()
  endif()
  list(APPEND libraries seamcheck_${name})
  get_target_property(links seamcheck_${name} INTERFACE_LINK_LIBRARIES)
  # These are headers alone, and no public header includes them.
  list(FILTER links EXCLUDE REGEX "LINK_ONLY:(Eigen3|nlohmann_json)::")
  set_target_properties(seamcheck_${name} PROPERTIES INTERFACE_LINK_LIBRARIES "${links}")
  string(REGEX MATCHALL "seamcheck::[a-z_0-9]+" own "${links}")
  list(TRANSFORM own REPLACE "^seamcheck::" "")
  list(APPEND pending ${own})
endwhile()
install(TARGETS ${libraries} EXPORT seamcheckTargets
        ARCHIVE DESTINATION lib COMPONENT development
        INCLUDES DESTINATION include)

install(DIRECTORY "${PROJECT_BINARY_DIR}/include/" DESTINATION include COMPONENT development)

set(package lib/cmake/seamcheck)
configure_package_config_file(cmake/seamcheckConfig.cmake.in package/seamcheckConfig.cmake
                              INSTALL_DESTINATION ${package} NO_SET_AND_CHECK_MACRO)
write_basic_package_version_file(package/seamcheckConfigVersion.cmake
                                 COMPATIBILITY AnyNewerVersion)
install(DIRECTORY "${PROJECT_BINARY_DIR}/package/" DESTINATION ${package} COMPONENT development)
install(EXPORT seamcheckTargets NAMESPACE seamcheck:: DESTINATION ${package} COMPONENT development)

# The host supplies the C and C++ runtimes, the NVIDIA driver, and its own MPI and NCCL.
install(RUNTIME_DEPENDENCY_SET carried
        PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|resolv|util|stdc\\+\\+|gcc_s)\\.so"
                            "^lib(cuda|nccl|mpi[a-z_]*)\\.so"
        LIBRARY DESTINATION lib/seamcheck COMPONENT libraries EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME "seamcheck-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR}")
set(CPACK_COMPONENTS_ALL runtime development libraries)
set(CPACK_COMPONENTS_GROUPING ALL_COMPONENTS_IN_ONE)
set(CPACK_ARCHIVE_COMPONENT_INSTALL ON)
set(CPACK_COMPONENT_INCLUDE_TOPLEVEL_DIRECTORY ON)
set(CPACK_STRIP_FILES ON)
include(CPack)
