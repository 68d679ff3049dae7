if(NOT TARGET seamcheck_bench)
  return()
endif()

seamcheck_test(bench LIBRARIES seamcheck::benchmarks seamcheck::backends)

add_test(NAME bench_times_a_case
         COMMAND seamcheck_bench --backend=cpu --benchmark_repetitions=2
                 "--case=gdn lens=70,3 cp=2 grad=1")
set_tests_properties(bench_times_a_case PROPERTIES
                     PASS_REGULAR_EXPRESSION "gdn/backward/cpu/.*_median.*error_over_limit")

add_test(NAME bench_refuses_an_empty_selection
         COMMAND seamcheck_bench --backend=cpu --benchmark_filter=no_such_op)
set_tests_properties(bench_refuses_an_empty_selection PROPERTIES
                     PASS_REGULAR_EXPRESSION "no benchmark matches")

add_test(NAME bench_lists_without_checking
         COMMAND seamcheck_bench --backend=cpu --benchmark_list_tests)
set_tests_properties(bench_lists_without_checking PROPERTIES
                     PASS_REGULAR_EXPRESSION "gdn/backward/cpu/" FAIL_REGULAR_EXPRESSION "pass in")

add_test(NAME ring_balance_times_each_rank
         COMMAND seamcheck_ring_balance --backend=cpu --rounds=2
                 "--case=attention lens=70,3 d=8 causal=1 cp=3 grad=1")
set_tests_properties(ring_balance_times_each_rank PROPERTIES PASS_REGULAR_EXPRESSION
                     "backward.*rank 2 +[0-9.]+ ms in 3 calls.*slowest / fastest [1-9]")

find_package(Python3 COMPONENTS Interpreter)
if(Python3_FOUND)
  # -S hides the installed packages, PyTorch among them.
  add_test(NAME bench_shows_a_missing_peer
           COMMAND Python3::Interpreter -B -S "${PROJECT_SOURCE_DIR}/bench/peers"
                   --program=$<TARGET_FILE:seamcheck_bench> --backend=cpu --repetitions=1
                   --benchmark_filter=qsa_select)
  set_tests_properties(bench_shows_a_missing_peer PROPERTIES
                       ENVIRONMENT_MODIFICATION PYTHONPATH=unset:
                       PASS_REGULAR_EXPRESSION "qsa_select/forward/cpu.*pytorch: missing")
  add_test(NAME bench_peer_table
           COMMAND Python3::Interpreter -B -S "${CMAKE_CURRENT_SOURCE_DIR}/peer_table_test.py"
                   $<TARGET_FILE:seamcheck_bench>)
  set_tests_properties(bench_peer_table PROPERTIES
                       ENVIRONMENT "PYTHONPATH=${PROJECT_SOURCE_DIR}/bench/peers")
endif()
