seamcheck_test(faults
  LIBRARIES seamcheck::faults seamcheck::judge seamcheck::backends
  LABELS faults)

add_test(NAME known_faults COMMAND seamcheck faults)
set_tests_properties(known_faults PROPERTIES LABELS faults)
