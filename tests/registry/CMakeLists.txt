seamcheck_test(registry LIBRARIES seamcheck::backends seamcheck::golden seamcheck::report)
