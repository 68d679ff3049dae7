seamcheck_test(cases LIBRARIES seamcheck::cases)
