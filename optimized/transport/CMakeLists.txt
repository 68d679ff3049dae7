seamcheck_library(communicators PUBLIC seamcheck::core)
