add_library(unruly_plugin MODULE unruly/plugin.cpp)
target_link_libraries(unruly_plugin PRIVATE seamcheck::core)

seamcheck_test(backends LIBRARIES seamcheck::backends seamcheck::runner)
add_dependencies(test_backends unruly_plugin)

add_subdirectory("${PROJECT_SOURCE_DIR}/examples/plugin" example_plugin)
set(judge_example_plugin "$<TARGET_FILE:seamcheck>" run --backend "$<TARGET_FILE:example_roll>"
    --op roll --require "format=thd partition=zigzag sp=1 fill=0 memory=dense cp=1|2|3")
add_test(NAME example_plugin COMMAND ${judge_example_plugin})
set_tests_properties(example_plugin PROPERTIES LABELS "example;roll")

if(NOT TARGET seamcheck_mpi_transport)
  return()
endif()

# seamcheck_mpi_test(NAME PROCESSES COMMAND...): on this machine alone, however few its cores.
function(seamcheck_mpi_test name processes)
  add_test(NAME ${name}
           COMMAND "${MPIEXEC_EXECUTABLE}" ${MPIEXEC_NUMPROC_FLAG} ${processes} ${ARGN})
  set(environment
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
    OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_mpi_yield_when_idle=1
    OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo
    OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_odls_base_sigkill_timeout=0)
  set_tests_properties(${name} PROPERTIES LABELS mpi TIMEOUT 300 ENVIRONMENT "${environment}"
                                          FAIL_REGULAR_EXPRESSION "Running 0 tests")
endfunction()

add_executable(test_mpi mpi/mpi_test.cpp)
target_compile_options(test_mpi PRIVATE -O0)
target_link_libraries(test_mpi PRIVATE seamcheck::backends fmt::fmt GTest::gmock)
add_dependencies(test_mpi unruly_plugin)
set(test_mpi "$<TARGET_FILE:test_mpi>")

seamcheck_mpi_test(mpi.rules.2 2 ${test_mpi} --gtest_filter=Processes.*:HostMemory.*)
seamcheck_mpi_test(mpi.rules.3 3 ${test_mpi} --gtest_filter=Processes.*:Slow.*)
seamcheck_mpi_test(mpi.rules.4 4 ${test_mpi} --gtest_filter=Processes.*)
seamcheck_mpi_test(mpi.crash 3 ${test_mpi} --gtest_filter=Fatal.Crash)
set_tests_properties(mpi.crash PROPERTIES
                     PASS_REGULAR_EXPRESSION "rank 2 crashed, which ends the job"
                     FAIL_REGULAR_EXPRESSION "outlived")
seamcheck_mpi_test(mpi.freeze 3 ${test_mpi} --gtest_filter=Fatal.Freeze)
set_tests_properties(mpi.freeze PROPERTIES PASS_REGULAR_EXPRESSION
                     "rank 2 did not answer within 2 s. then rank 2 was lost")

set(smoke "$<TARGET_FILE:seamcheck>" run --backend cpu --tier smoke --transport mpi)
seamcheck_mpi_test(mpi.smoke.2 2 ${smoke} --where "cp=2 sp=1" --require "scheme=auto")
seamcheck_mpi_test(mpi.smoke.3 3 ${smoke} --where "cp=3 sp=1" --require "scheme=auto")
seamcheck_mpi_test(mpi.smoke.4 4 ${smoke} --where "cp=2|4" --require "sp=1 scheme=auto")

# Another MPI's launcher leaves a process on its own, with that launcher's variables.
get_test_property(mpi.smoke.2 ENVIRONMENT loopback_only)
foreach(variable OMPI_COMM_WORLD_SIZE PMI_SIZE SLURM_STEP_NUM_TASKS)
  add_test(NAME mpi.launcher.${variable}
           COMMAND sh -c "${variable}=3 \"$@\"; echo exit $?" sh ${smoke} --op roll)
  set_tests_properties(mpi.launcher.${variable} PROPERTIES LABELS mpi ENVIRONMENT "${loopback_only}"
                       PASS_REGULAR_EXPRESSION "${variable}=3.*another MPI.*exit 2\n")
endforeach()
seamcheck_mpi_test(mpi.launcher.within_slurm 1 env SLURM_STEP_NUM_TASKS=3 ${smoke} --case roll)

if(TARGET seamcheck_nccl_transport)
  seamcheck_mpi_test(nccl.rules 3 ${test_mpi} nccl --gtest_filter=Processes.*:Slow.*)
  set_tests_properties(nccl.rules PROPERTIES LABELS cuda SKIP_RETURN_CODE 77)
endif()
