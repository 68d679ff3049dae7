file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(seamcheck ${sources})
target_link_libraries(seamcheck PRIVATE seamcheck::backends seamcheck::golden seamcheck::report
                                        seamcheck::perf CLI11::CLI11 fmt::fmt
                                        nlohmann_json::nlohmann_json
                                        $<TARGET_NAME_IF_EXISTS:seamcheck_faults>)
# Nothing here is hot, and CLI11 is slow to optimise.
target_compile_options(seamcheck PRIVATE -O0)
add_dependencies(seamcheck seamcheck_worker)
foreach(command golden faults)
  if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/${command}_command.cpp")
    set_property(SOURCE main.cpp APPEND PROPERTY COMPILE_DEFINITIONS HAS_${command})
  endif()
endforeach()
