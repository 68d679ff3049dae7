if(TARGET seamcheck_cuda)
  seamcheck_test(cuda_host LIBRARIES seamcheck::cuda)
endif()
