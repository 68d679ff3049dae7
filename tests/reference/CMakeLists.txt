seamcheck_test(reference LIBRARIES seamcheck::reference rapidcheck OpenMP::OpenMP_CXX)
# The properties try the same cases on every run.
set_tests_properties(reference PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1 max_success=100")
