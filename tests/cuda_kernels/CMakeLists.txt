if(TARGET seamcheck_cuda)
  seamcheck_test(cuda_kernels SOURCES graph_test.cpp kernels_test.cpp ../parallel/packs.cpp
    LIBRARIES seamcheck::cuda seamcheck::cuda_device seamcheck::parallel seamcheck::cases
              seamcheck::reference)
  set_tests_properties(cuda_kernels PROPERTIES
    LABELS cuda SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
endif()
if(TARGET seamcheck_nccl)
  seamcheck_test(nccl_communicator SOURCES nccl_test.cpp
    LIBRARIES seamcheck::nccl seamcheck::cuda_device)
  set_tests_properties(nccl_communicator PROPERTIES
    LABELS cuda SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
endif()
