if(TARGET seamcheck_cuda)
  seamcheck_test(cuda_kernels LIBRARIES seamcheck::cuda seamcheck::cuda_device)
  set_tests_properties(cuda_kernels PROPERTIES
    LABELS cuda SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
endif()
