seamcheck_library(parallel PUBLIC seamcheck::core)
