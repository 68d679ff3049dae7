add_library(unruly_plugin MODULE unruly/plugin.cpp)
target_link_libraries(unruly_plugin PRIVATE seamcheck::core)

seamcheck_test(backends LIBRARIES seamcheck::backends seamcheck::runner)
add_dependencies(test_backends unruly_plugin)
