# `cpack` packs the installed package and the component `tarball`: the Python package,
# scripts/accept with the tests that it runs, and the shared libraries that a bare GPU host lacks.
set(only_for_tarball COMPONENT tarball EXCLUDE_FROM_ALL)

# The programs behind the ctest label `cuda`, and what they and the Python package load.
set(extras seamcheck_python seamcheck_kernels seamcheck_processor test_conformance test_mpi
           unruly_plugin)
if(SEAMCHECK_TESTS)
  get_directory_property(kernel_tests DIRECTORY tests/cuda_kernels BUILDSYSTEM_TARGETS)
  list(APPEND extras ${kernel_tests})
endif()

add_custom_target(tarball_contents)
add_dependencies(tarball_contents ${runnables} ${libraries})
foreach(target IN LISTS extras)
  if(TARGET ${target})
    add_dependencies(tarball_contents ${target})
    set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS ${target} RUNTIME DESTINATION libexec ${only_for_tarball}
                              LIBRARY DESTINATION lib ${only_for_tarball})
  endif()
endforeach()

install(PROGRAMS scripts/accept DESTINATION scripts ${only_for_tarball})
install(DIRECTORY tests/python DESTINATION tests ${only_for_tarball}
        FILES_MATCHING PATTERN test_gpu*.py PATTERN kernel_*.py PATTERN wired_model.py
        PATTERN __pycache__ EXCLUDE)
install(FILES bench/layers.py DESTINATION bench ${only_for_tarball})
install(DIRECTORY python/seamcheck DESTINATION python ${only_for_tarball}
        PATTERN __pycache__ EXCLUDE)

# The commit is noted by the build, as the checkout may have moved on by the time of packing.
set(commit "${PROJECT_BINARY_DIR}/COMMIT")
add_custom_target(seamcheck_commit ALL
  COMMAND sh -c "(git describe --always --dirty --abbrev=12 --exclude='*' 2>/dev/null || echo unknown) >\"$0\""
          "${commit}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  VERBATIM)
add_dependencies(tarball_contents seamcheck_commit)
install(FILES "${commit}" DESTINATION share/seamcheck ${only_for_tarball})

install(CODE [[set(root "${CMAKE_INSTALL_PREFIX}")]] ${only_for_tarball})
install(SCRIPT cmake/BundleLibraries.cmake ${only_for_tarball})

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME "seamcheck-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR}")
# Into one folder and in this order, since the last step rewrites the programs of the first.
set(CPACK_MONOLITHIC_INSTALL ON)
foreach(component runtime development tarball)
  list(APPEND CPACK_INSTALL_CMAKE_PROJECTS "${PROJECT_BINARY_DIR}" seamcheck ${component} /)
endforeach()
set(CPACK_STRIP_FILES ON)
include(CPack)
