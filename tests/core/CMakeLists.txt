seamcheck_test(core LIBRARIES seamcheck::core seamcheck::reference)
