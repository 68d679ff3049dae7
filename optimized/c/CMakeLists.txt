# The C interface is the same for every device. python/CMakeLists.txt links it into their modules.
add_library(seamcheck_c OBJECT interface.cpp pass_plan.cpp)
target_link_libraries(seamcheck_c PUBLIC seamcheck::parallel
                                  PRIVATE nlohmann_json::nlohmann_json fmt::fmt)
set_target_properties(seamcheck_c PROPERTIES CXX_VISIBILITY_PRESET hidden)
