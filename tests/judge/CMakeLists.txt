seamcheck_test(judge LIBRARIES seamcheck::backends seamcheck::report)
add_dependencies(test_judge seamcheck_worker)
