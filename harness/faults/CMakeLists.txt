seamcheck_library(known_faults
  SOURCES attempt.cpp elements.cpp faults.cpp families/*.cpp
  PUBLIC seamcheck::core
  PRIVATE seamcheck::parallel seamcheck::cpu)

# A worker loads this for `--backend fault:NAME` alone, so no real backend shares a program with it.
add_library(seamcheck_faults MODULE module.cpp)
target_link_libraries(seamcheck_faults PRIVATE seamcheck::known_faults fmt::fmt)
target_link_options(seamcheck_faults PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
add_dependencies(seamcheck_backends seamcheck_faults)
