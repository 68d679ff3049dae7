seamcheck_library(faults
  SOURCES injector.cpp elements.cpp faults.cpp families/*.cpp
  PUBLIC seamcheck::core
  PRIVATE seamcheck::parallel seamcheck::cpu)

# A worker loads this for `--backend fault:NAME` alone, so no real backend shares a program with it.
add_library(seamcheck_faults_module MODULE module.cpp)
set_target_properties(seamcheck_faults_module PROPERTIES OUTPUT_NAME seamcheck_faults)
target_link_libraries(seamcheck_faults_module PRIVATE seamcheck::faults fmt::fmt)
target_link_options(seamcheck_faults_module PRIVATE LINKER:--exclude-libs,ALL)
if(NOT SEAMCHECK_SANITIZE)  # A sanitiser's runtime comes from the program.
  target_link_options(seamcheck_faults_module PRIVATE LINKER:--no-undefined)
endif()
add_dependencies(seamcheck_backends seamcheck_faults_module)
