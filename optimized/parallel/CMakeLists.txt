seamcheck_library(parallel SOURCES *.cpp ../api/*.cpp PUBLIC seamcheck::core)
