# What the Python package loads with ctypes. It needs no Python to build.
file(GLOB sources CONFIGURE_DEPENDS bridge/*.cpp)
add_library(seamcheck_python MODULE ${sources})
target_link_libraries(seamcheck_python PRIVATE seamcheck::files seamcheck::report
                                               nlohmann_json::nlohmann_json)
target_link_options(seamcheck_python PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set_target_properties(seamcheck_python PROPERTIES CXX_VISIBILITY_PRESET hidden)
add_dependencies(seamcheck_python seamcheck_processor)

include(Wheel.cmake)
