file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(seamcheck ${sources})
target_link_libraries(seamcheck PRIVATE seamcheck::backends seamcheck::golden seamcheck::report
                                        seamcheck::perf CLI11::CLI11 fmt::fmt
                                        nlohmann_json::nlohmann_json
                                        seamcheck::faults)
# Nothing here is hot, and CLI11 is slow to optimise.
target_compile_options(seamcheck PRIVATE -O0)
add_dependencies(seamcheck seamcheck_worker)
