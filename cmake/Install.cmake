# `cmake --install` gives the programs, their modules, the goldens and find_package(seamcheck).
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
foreach(name faults_module cuda_backend mpi_transport nccl_transport)
  if(TARGET seamcheck_${name})
    list(APPEND runnables seamcheck_${name})
  endif()
endforeach()
foreach(target IN LISTS runnables)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  set(programs bin)
  if(target STREQUAL "seamcheck_worker")
    set(programs libexec)
  endif()
  install(TARGETS ${target}
          RUNTIME DESTINATION ${programs} COMPONENT runtime
          LIBRARY DESTINATION lib COMPONENT runtime)
endforeach()
install(DIRECTORY golden/data/ DESTINATION share/seamcheck/golden COMPONENT runtime)
install(DIRECTORY docs examples DESTINATION share/seamcheck COMPONENT runtime
        PATTERN __pycache__ EXCLUDE)
install(FILES LICENSE DESTINATION share/seamcheck COMPONENT runtime)

# The public libraries, and whichever others of ours they link.
set(pending plugin reference cpu parallel transport cuda cuda_device nccl backends report gtest)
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

include(Tarball)
