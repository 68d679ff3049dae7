# In the tree, headers are included by their paths from its root. Users include them as
# seamcheck/..., so the public ones are copied to include/seamcheck with their includes rewritten.
if(NOT CMAKE_SCRIPT_MODE_FILE)
  add_custom_target(seamcheck_headers ALL
    COMMAND "${CMAKE_COMMAND}" "-DOUTPUT=${PROJECT_BINARY_DIR}/include/seamcheck"
            -P "${CMAKE_CURRENT_LIST_FILE}"
    VERBATIM)
  return()
endif()
cmake_policy(VERSION 3.22)

set(pending
  core/error.hpp core/module.hpp core/plugin_bridge.hpp core/version.hpp cases/fill.hpp
  reference/placement.hpp reference/reference.hpp optimized/api/backend.hpp
  optimized/api/passes.hpp optimized/transport/nccl.hpp optimized/transport/subgroup.hpp
  harness/transport/thread_ranks.hpp harness/gtest/conformance.hpp harness/report/report.hpp)

# Users of the kernels find all that connects their ranks in one folder.
function(publish variable)
  string(REPLACE "harness/transport/" "optimized/transport/" text "${${variable}}")
  # The calls by name are documented beside the schemes.
  string(REGEX REPLACE "optimized/api/(backend|passes)" "optimized/parallel/\\1" text "${text}")
  set(${variable} "${text}" PARENT_SCOPE)
endfunction()

set(done "")
while(pending)
  list(POP_FRONT pending header)
  if(header IN_LIST done)
    continue()
  endif()
  list(APPEND done ${header})
  file(READ "${CMAKE_CURRENT_LIST_DIR}/../${header}" text)
  string(REGEX MATCHALL "\n#include \"[^\"]+" included "${text}")
  list(TRANSFORM included REPLACE "\n#include \"" "")
  list(APPEND pending ${included})

  string(REPLACE "\n#include \"" "\n#include \"seamcheck/" text "${text}")
  publish(text)
  publish(header)
  # Unlike file(WRITE), this leaves an unchanged file alone.
  file(CONFIGURE OUTPUT "${OUTPUT}/${header}" CONTENT "@text@" @ONLY)
endwhile()
