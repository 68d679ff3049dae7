seamcheck_library(gtest
  PUBLIC seamcheck::backends seamcheck::judge GTest::gtest
  PRIVATE seamcheck::report seamcheck::runner)
