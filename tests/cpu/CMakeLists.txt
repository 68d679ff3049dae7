seamcheck_test(cpu LIBRARIES seamcheck::cpu OpenMP::OpenMP_CXX LABELS cpu)
